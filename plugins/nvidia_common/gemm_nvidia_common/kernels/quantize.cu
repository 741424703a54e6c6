// Quantises matrices, with one scale for each block of their elements. `quantize.py` describes the launches.
//
// A thread handles a run of 16 elements of a row at a time. A team of threads takes a block: it finds the block's peak,
// and then writes its scale and its codes. If each thread has only one run, that stays in registers in between.
//
// A block that is too large for one team is dealt out in pieces. A launch of the stage `survey` first leaves the peak of
// each piece in scratch memory. NVFP4 finds the peak of a whole matrix in the same way.
#include "ptx/threads.cuh"
#include "scale_rules.cuh"
#include "scheduler.cuh"

enum class Stage {
  survey,    // only finds the peak of each piece
  held,      // each thread has one run, and holds it in registers
  reread,    // reads the block twice: for its peak, and then for its codes
  surveyed,  // takes the block's peak from a survey
};

using Source = GEMM_SOURCE;
using Code = GEMM_CODE;
using Rule = GEMM_RULE<Code>;
constexpr Stage stage = Stage::GEMM_STAGE;
constexpr int threads = GEMM_THREADS, team_threads = GEMM_TEAM_THREADS, run_elements = GEMM_RUN_ELEMENTS;
constexpr bool loads_vectors = GEMM_LOADS_VECTORS, stores_vectors = GEMM_STORES_VECTORS;
// A packed matrix has zeros as its padding, and marks a block that is not finite by its scale.
constexpr bool is_packed = GEMM_IS_PACKED;
constexpr bool has_matrix_divisor = is_same<Rule, E4m3Scale<Code>>;
// The scales' rows are counted in three digits and their columns in two. These are the bases of all but the first.
constexpr u32 middle_rows = GEMM_MIDDLE_ROWS, inner_rows = GEMM_INNER_ROWS, inner_columns = GEMM_INNER_COLUMNS;
static_assert(team_threads <= warp_threads || team_threads == threads);
static_assert(stores_vectors || code_bits<Code> == 8);

// All strides count bytes.
struct Matrices {
  u8* data;
  i64 batch_strides[2], row_stride, column_stride;
  int rows, columns;
};

struct Scales {
  u8* data;
  i64 batch_strides[2], row_strides[3], column_strides[2];
  int rows, columns;  // with their padding
  i64 bytes;          // of a packed matrix's plane, which is followed by zeros up to the next vector
};

struct Arguments {
  Matrices source, codes;
  Scales scales;
  float* peaks;
  int surveyed_pieces;  // of a block, or for NVFP4 of a matrix
  int height, width;    // of a block
  u32 block_runs;
  Divisor row_runs;
  Divisor matrix_groups, inner_batch;  // a group is a block of threads
  u32 matrix_teams;
  Divisor pieces, neighbours;  // teams take the pieces of a block, then its neighbours in one direction
  int runs_down;
};

// What one team works on.
struct Piece {
  int matrix, batch[2];
  u32 team;  // within the matrix
  int down, across, index;
};

// The first element of a run, and how many of its elements lie in the block.
struct Place {
  int row, column, length;

  INLINE int length_in(const Matrices& matrices) const {
    return row < matrices.rows ? min(length, matrices.columns - column) : 0;
  }
  INLINE u8* address_in(const Matrices& matrices, const Piece& piece, int elements_in_stride = 1) const {
    return matrices.data + piece.batch[0] * matrices.batch_strides[0] + piece.batch[1] * matrices.batch_strides[1] +
           row * matrices.row_stride + column / elements_in_stride * matrices.column_stride;
  }
};

struct Run {
  float values[run_elements];
};

// The largest finite magnitude, and whether there is any other. Its sign bit stands for that between launches.
struct Peak {
  float size = 0;
  bool is_unsound = false;

  INLINE void include(const Run& run) {
    float zeros = 0;  // or NaN
#pragma unroll
    for (float value : run.values) {
      size = fmaxf(size, fabsf(__fmaf_rn(value, 0, value)));  // an infinity becomes NaN, which is passed over
      if constexpr (is_packed) zeros = __fmaf_rn(value, 0, zeros);
    }
    is_unsound |= zeros != 0;
  }
  INLINE void include(float other) {
    size = fmaxf(size, fabsf(other));
    if constexpr (is_packed) is_unsound |= __float_as_int(other) < 0;
  }
  INLINE float as_float() const { return __uint_as_float(__float_as_uint(size) | u32(is_unsound) << 31); }

  // Gives each of so many neighbouring threads the peak of them all. A kernel does this at most once for a whole group.
  template <int count> INLINE void share() {
#pragma unroll
    for (int distance = 1; distance < smaller(count, warp_threads); distance *= 2) {
      include(__shfl_xor_sync(~0u, as_float(), distance));
    }
    if constexpr (count > warp_threads) {
      __shared__ float of_warps[count / warp_threads];
      if (ptx::lane() == 0) of_warps[threadIdx.x / warp_threads] = as_float();
      __syncthreads();
#pragma unroll
      for (float other : of_warps) include(other);
    }
  }
};

INLINE Piece own_piece(const Arguments& arguments) {
  const auto [matrix, group] = arguments.matrix_groups.divide(blockIdx.x);
  const auto [outer, inner] = arguments.inner_batch.divide(matrix);
  const u32 team = group * (threads / team_threads) + threadIdx.x / team_threads;
  const auto [block, index] = arguments.pieces.divide(team);
  const auto [slow, fast] = arguments.neighbours.divide(block);
  return {matrix, {inner, outer}, team, arguments.runs_down ? fast : slow, arguments.runs_down ? slow : fast, index};
}

INLINE Place place_of(const Arguments& arguments, const Piece& piece, u32 run) {
  const auto [row, in_row] = arguments.row_runs.divide(run);
  const bool exists = run < arguments.block_runs && piece.team < arguments.matrix_teams;
  const int column = in_row * run_elements;
  return {int(u32(piece.down) * arguments.height + row), int(u32(piece.across) * arguments.width + column),
          exists ? min(run_elements, arguments.width - column) : 0};
}

// Elements beyond the block or the matrix are zero.
INLINE Run load(const Matrices& source, const Piece& piece, Place place) {
  constexpr int count = run_elements * sizeof(Source) / vector_bytes;
  union {
    uint4 vectors[count];
    Source elements[run_elements];
  } loaded{};
  const u8* from = place.address_in(source, piece);
  const int length = place.length > 0 ? place.length_in(source) : 0;
  if constexpr (loads_vectors) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (length > 0) loaded.vectors[i] = reinterpret_cast<const uint4*>(from)[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < run_elements; ++i) {
      if (i < length) loaded.elements[i] = *reinterpret_cast<const Source*>(from + i * source.column_stride);
    }
  }
  Run run;
#pragma unroll
  for (int i = 0; i < run_elements; ++i) run.values[i] = widen(loaded.elements[i]);
  return run;
}

// In a packed matrix, what is not finite has the code of zero. Otherwise it stays, as far as the type allows.
INLINE u32 encode(const Rule& rule, float first, float second) {
  const auto is_finite = [](float value) { return fabsf(value) <= 0x1.fffffep127f; };
  if constexpr (is_packed) {
    first = is_finite(first) ? first : 0;
    second = is_finite(second) ? second : 0;
  }
  u32 pair = code_pair<Code>(rule.divide(first), rule.divide(second));
  if constexpr (is_same<Code, e5m2>) {  // whose infinities, 0x7C and 0xFC, the instruction never gives
    const auto is_infinite = [](float value) { return __float_as_uint(value) << 1 == 0xFF000000; };
    if (is_infinite(first)) pair = (pair & 0xFF00) | (first < 0 ? 0xFC : 0x7C);
    if (is_infinite(second)) pair = (pair & 0x00FF) | (second < 0 ? 0xFC00 : 0x7C00);
  }
  return pair;
}

INLINE void store(const Matrices& codes, const Piece& piece, Place place, const Run& run, const Rule& rule) {
  constexpr int word_codes = 32 / code_bits<Code>, count = run_elements / word_codes;
  struct alignas(4 * count) Words {
    u32 words[count];
  } encoded{};
#pragma unroll
  for (int i = 0; i < run_elements; i += 2) {
    encoded.words[i / word_codes] |= encode(rule, run.values[i], run.values[i + 1]) << i % word_codes * code_bits<Code>;
  }
  u8* to = place.address_in(codes, piece, 8 / code_bits<Code>);
  const int length = place.length > 0 ? place.length_in(codes) : 0;
  if constexpr (stores_vectors) {
    if (length > 0) *reinterpret_cast<Words*>(to) = encoded;
  } else {
#pragma unroll
    for (int i = 0; i < run_elements; ++i) {
      if (i < length) to[i * codes.column_stride] = encoded.words[i / 4] >> i % 4 * 8;
    }
  }
}

INLINE u8* scales_of(const Scales& scales, const Piece& piece) {
  return scales.data + piece.batch[0] * scales.batch_strides[0] + piece.batch[1] * scales.batch_strides[1];
}

INLINE void store_scale(const Arguments& arguments, const Piece& piece, Rule::Stored scale) {
  const Scales& scales = arguments.scales;
  if (piece.down >= scales.rows || piece.across >= scales.columns) return;
  const u32 row = piece.down, column = piece.across;
  const i64 offset = row / (middle_rows * inner_rows) * scales.row_strides[0] +
                     row / inner_rows % middle_rows * scales.row_strides[1] + row % inner_rows * scales.row_strides[2] +
                     column / inner_columns * scales.column_strides[0] + column % inner_columns * scales.column_strides[1];
  const bool is_padding = is_packed && (row * arguments.height >= arguments.source.rows ||
                                        column * arguments.width >= arguments.source.columns);
  *reinterpret_cast<Rule::Stored*>(scales_of(scales, piece) + offset) = is_padding ? 0 : scale;
}

// What follows a packed matrix's scales: their padding, and NVFP4's planes `multiplier` and `divisor`.
INLINE void store_ending(const Scales& scales, const Piece& piece, float matrix_divisor) {
  u8* end = scales_of(scales, piece) + scales.bytes;
  while (reinterpret_cast<u64>(end) % vector_bytes) *end++ = 0;
  if constexpr (has_matrix_divisor) {
    reinterpret_cast<float4*>(end)[0] = {1, 0, 0, 0};
    reinterpret_cast<float4*>(end)[1] = {matrix_divisor, 0, 0, 0};
  }
}

// The peak of the block, or the matrix, that has this number in the survey.
INLINE Peak surveyed_peak(const Arguments& arguments, i64 number) {
  Peak peak;
  const float* peaks = arguments.peaks + number * arguments.surveyed_pieces;
  for (int piece = threadIdx.x; piece < arguments.surveyed_pieces; piece += threads) peak.include(peaks[piece]);
  peak.share<threads>();
  return peak;
}

extern "C" __global__ __launch_bounds__(threads) void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  const Piece piece = own_piece(arguments);
  const u32 first_run = piece.index * team_threads + threadIdx.x % team_threads;
  const auto for_each_run = [&](auto body) {
    for (u32 run = first_run; run < arguments.block_runs; run += arguments.pieces.value * team_threads) {
      const Place place = place_of(arguments, piece, run);
      body(place, load(arguments.source, piece, place));
    }
  };
  const Place first_place = place_of(arguments, piece, first_run);
  // The next kernel waits for this one to end, and so for the one before. Meanwhile it can prefetch its weights.
  ptx::let_next_grid_start();
  ptx::wait_for_previous_grid();

  Peak peak;
  Run held;
  if constexpr (stage == Stage::surveyed) {
    peak = surveyed_peak(arguments, arguments.pieces.divide(blockIdx.x).quotient);
  } else {
    if constexpr (stage == Stage::held) {
      peak.include(held = load(arguments.source, piece, first_place));
    } else {
      for_each_run([&](Place, const Run& run) { peak.include(run); });
    }
    peak.share<team_threads>();
  }

  if constexpr (stage == Stage::survey) {
    if (threadIdx.x == 0) arguments.peaks[blockIdx.x] = peak.as_float();
  } else {
    float matrix_divisor = 1;
    if constexpr (has_matrix_divisor) {
      matrix_divisor = E4m3Scale<Code>::divisor_of(surveyed_peak(arguments, piece.matrix).size);
    }
    const Rule rule(peak.size, matrix_divisor);
    if constexpr (stage == Stage::held) {
      store(arguments.codes, piece, first_place, held, rule);
    } else {
      for_each_run([&](Place place, const Run& run) { store(arguments.codes, piece, place, run, rule); });
    }
    if (first_run == 0) store_scale(arguments, piece, peak.is_unsound ? Rule::nan : rule.stored);
    if (is_packed && first_run == 0 && piece.team == 0) store_ending(arguments.scales, piece, matrix_divisor);
  }
}
