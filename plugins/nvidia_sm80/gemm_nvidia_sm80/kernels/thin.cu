// A matrix times a few vectors, in fp32 or fp64. The memory sets the speed, so each element of the matrix goes straight
// to the one thread that uses it. The vectors come through L1.
//
// A line is a row of A or a column of B. A `team` of threads shares some lines, and divides K. Its sums are added up by
// shuffles and then through shared memory, always in the same order. `thin.py` works out every size.
#include "epilogue.cuh"
#include "k_ranges.cuh"
#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "scheduler.cuh"

constexpr int threads = GEMM_THREADS;
constexpr bool matrix_is_a = GEMM_MATRIX_IS_A;
constexpr bool k_major = GEMM_K_MAJOR;  // whether the matrix is read along K, and not across its lines
constexpr int own_lines = GEMM_OWN_LINES, vectors = GEMM_VECTORS;

// A run is the neighbouring elements of the matrix that one load fetches: 16 bytes if it is aligned, or else one.
constexpr int run = GEMM_RUN, k_run = k_major ? run : 1, line_run = k_major ? 1 : run;
constexpr int line_runs = own_lines / line_run, k_runs = GEMM_K_RUNS;  // of a thread, in one step
constexpr bool vectors_in_runs = GEMM_VECTORS_IN_RUNS;

// The matrix or the vectors. Strides count elements.
struct Lines {
  const Real* data;
  i64 batch_strides[2], line_stride, k_stride;
  int count;

  // A line beyond the last stands for one that exists. Its sums are never written.
  INLINE const Real* start(const int (&batch)[2], int line, int width) const {
    return data + batch[0] * batch_strides[0] + batch[1] * batch_strides[1] + min(line, count - width) * line_stride;
  }
};

struct Arguments {
  Lines matrix, vectors;
  EpilogueArguments epilogue;
  Schedule schedule;  // a tile's rows are lines of the matrix, and its columns are vectors
  int k;
  KRanges ranges;
  int team_bits;  // a team has 2^team_bits threads
};

// Where a thread stands in its block. Neighbours read neighbouring runs.
struct Place {
  int team, teams;        // the threads of a team, and the teams of a block
  int k_rank, line_rank;  // which of its team's threads it is, and which team is its own
  int lane_mask;          // the bits of a lane's number that change within a team
  int share, shares;      // which of its team's warps it is in

  INLINE explicit Place(int team_bits) : team(1 << team_bits), teams(threads >> team_bits) {
    const int thread = threadIdx.x, team_number_bits = __ffs(threads) - 1 - team_bits;
    k_rank = k_major ? thread & (team - 1) : thread >> team_number_bits;
    line_rank = k_major ? thread >> team_bits : thread & (teams - 1);
    lane_mask = (k_major ? team - 1 : -teams) & (warp_threads - 1);
    share = k_rank >> __popc(lane_mask), shares = team >> __popc(lane_mask);
  }

  // One of its lines, counted from the tile's first.
  INLINE int line(int own) const { return (own / line_run * teams + line_rank) * line_run + own % line_run; }
  INLINE int tile_lines() const { return teams * own_lines; }
};

using Sums = Real[own_lines][vectors];

INLINE Run<Real, k_run> load_of_vector(const Real* from, i64 stride) {
  if constexpr (vectors_in_runs) return *reinterpret_cast<const Run<Real, k_run>*>(from);
  Run<Real, k_run> values;
#pragma unroll
  for (int k = 0; k < k_run; ++k) values.elements[k] = from[k * stride];
  return values;
}

// A thread's walk along K.
class Walk {
 public:
  INLINE Walk(const Arguments& arguments, const Place& place, const TilePosition& tile, int first_step)
      : spacing(place.team * k_run),
        matrix_stride(k_run > 1 ? 1 : arguments.matrix.k_stride),
        vector_stride(vectors_in_runs ? 1 : arguments.vectors.k_stride) {
    const int first = first_step * k_runs * spacing + place.k_rank * k_run;
    k_left = arguments.k - first;
#pragma unroll
    for (int i = 0; i < line_runs; ++i) {
      const int line = tile.row * place.tile_lines() + place.line(i * line_run);
      lines[i] = arguments.matrix.start(tile.batch, line, line_run) + first * matrix_stride;
    }
#pragma unroll
    for (int i = 0; i < vectors; ++i)
      others[i] = arguments.vectors.start(tile.batch, tile.column * vectors + i, 1) + first * vector_stride;
  }

  INLINE bool has_whole_step() const { return (k_runs - 1) * spacing < k_left; }
  INLINE bool has_ended() const { return k_left <= 0; }

  // All of the step's loads from the matrix are issued before the first is used.
  template <bool is_whole> INLINE void take_step(Sums& sums) {
    Run<Real, run> held[k_runs][line_runs] = {};
#pragma unroll
    for (int at = 0; at < k_runs; ++at) {
      if (!is_whole && at * spacing >= k_left) continue;
#pragma unroll
      for (int i = 0; i < line_runs; ++i)
        held[at][i] = ptx::load_once<Real, run>(lines[i] + at * (spacing * matrix_stride));
    }
    for_each_index<0, k_runs>([&]<int at>() {
#pragma unroll
      for (int vector = 0; vector < vectors; ++vector) {
        Run<Real, k_run> other{};
        if (is_whole || at * spacing < k_left)
          other = load_of_vector(others[vector] + at * (spacing * vector_stride), vector_stride);
#pragma unroll
        for (int term = 0; term < own_lines * k_run; ++term) {
          Real& sum = sums[term / k_run][vector];
          sum = multiply_add(held[at][term / run].elements[term % run], other.elements[term % k_run], sum);
        }
      }
    });
    advance(k_runs * spacing);
  }

 private:
  const int spacing;  // in K, from one of its runs to the next
  const i64 matrix_stride, vector_stride;
  const Real *lines[line_runs], *others[vectors];
  int k_left;

  INLINE void advance(int depth) {
    k_left -= depth;
#pragma unroll
    for (int i = 0; i < line_runs; ++i) lines[i] += depth * matrix_stride;
#pragma unroll
    for (int i = 0; i < vectors; ++i) others[i] += depth * vector_stride;
  }
};

// Leaves the sums of each of a team's warps in shared memory, as [share][vector][line].
INLINE void add_within_warps(Sums& sums, const Place& place, Real* shared) {
#pragma unroll 1
  for (int distance = 1; distance < warp_threads; distance *= 2) {
    if (!(place.lane_mask & distance)) continue;
#pragma unroll
    for (int i = 0; i < own_lines * vectors; ++i)
      sums[i / vectors][i % vectors] += __shfl_xor_sync(~0u, sums[i / vectors][i % vectors], distance);
  }
  if (threadIdx.x & place.lane_mask) return;
#pragma unroll
  for (int i = 0; i < own_lines * vectors; ++i) {
    const int line = i / vectors, vector = i % vectors;
    shared[(place.share * vectors + vector) * place.tile_lines() + place.line(line)] = sums[line][vector];
  }
}

INLINE void write_tile(const Arguments& arguments, const Place& place, const TilePosition& tile, const Real* shared) {
  const int lines = place.tile_lines(), line_bits = __ffs(lines) - 1, elements = vectors * lines;
#pragma unroll 1
  for (int element = threadIdx.x; element < elements; element += threads) {
    const int line = tile.row * lines + (element & (lines - 1));
    const int vector = tile.column * vectors + (element >> line_bits);
    if (line >= arguments.matrix.count || vector >= arguments.vectors.count) continue;
    Real sum = shared[element];
#pragma unroll 4
    for (int share = 1; share < place.shares; ++share) sum += shared[share * elements + element];
    const int row = matrix_is_a ? line : vector, column = matrix_is_a ? vector : line;
    Epilogue(arguments.epilogue, tile.batch, row, column).write_one(sum, 0, 0);
  }
}

extern "C" __global__ __launch_bounds__(threads, 1) void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  const Place place(arguments.team_bits);
  const TilePosition tile = arguments.schedule.locate(blockIdx.x);
  const KRange range = arguments.ranges.of_part(tile.batch);
  Walk walk(arguments, place, tile, range.first);
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();

  Sums sums = {};
  int steps = range.steps;
#pragma unroll 1
  for (; steps > 0 && walk.has_whole_step(); --steps) walk.take_step<true>(sums);
  if (steps > 0 && !walk.has_ended()) walk.take_step<false>(sums);

  add_within_warps(sums, place, shared_array<Real>());
  __syncthreads();
  write_tile(arguments, place, tile, shared_array<Real>());
}
