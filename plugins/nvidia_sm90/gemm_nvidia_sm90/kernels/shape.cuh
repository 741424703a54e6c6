// The kernel's compile-time shape. `geometry.py` works out every size, and passes them in as macros.
#pragma once
#include "experts.cuh"
#include "last_wave.cuh"
#include "panel.cuh"
#include "ring.cuh"
#include "slices.cuh"

using Sum = GEMM_SUM;

constexpr int mma_rows = 64;  // of one wgmma

constexpr int tile_m = GEMM_TILE_M, tile_n = GEMM_TILE_N;
constexpr int consumers = GEMM_CONSUMERS;                      // warpgroups, each with its own rows
constexpr int strips = tile_m / consumers / mma_rows;          // wgmmas down one consumer's rows
constexpr int groups = tile_n / group_columns;
constexpr int consumer_threads = consumers * warpgroup_threads;
static_assert(strips * consumers * mma_rows == tile_m && groups * group_columns == tile_n);

// A stage holds `slabs` slabs, each a panel of A and then one of B.
constexpr int slabs = GEMM_SLABS;
constexpr int stages = GEMM_STAGES;

// A cluster is cluster_m by cluster_n tiles, `split` times over, with the rank counting down M first.
constexpr int cluster_m = GEMM_CLUSTER_M, cluster_n = GEMM_CLUSTER_N, split = GEMM_SPLIT;
constexpr int cluster_blocks = cluster_m * cluster_n * split;

// Whether a block goes on to further jobs, and whether the last of them may be pieces of tiles.
constexpr bool persistent = GEMM_PERSISTENT, stream_k = GEMM_STREAM_K;
static_assert(persistent ? split == 1 : !stream_k);

constexpr int token_stride = tokens_along_n ? tile_n * cluster_n : tile_m * cluster_m;
static_assert(!grouped || (persistent && !stream_k));

using PanelA = Panel<GEMM_A_LINES, GEMM_A_K_MAJOR, cluster_n, ptx::Eviction::GEMM_A_EVICTION, 0>;
using PanelB = Panel<GEMM_B_LINES, GEMM_B_K_MAJOR, cluster_m, ptx::Eviction::GEMM_B_EVICTION, PanelA::bytes>;
constexpr int slab_bytes = PanelA::bytes + PanelB::bytes;
constexpr int stage_bytes = slabs * slab_bytes;

// Shared memory: the ring at 0, then these.
constexpr int staging_offset = stages * stage_bytes;
constexpr int barriers_offset = GEMM_BARRIERS_OFFSET;
static_assert(barriers_offset + Ring<stages>::barrier_bytes + ptx::Mbarrier::bytes <= GEMM_SHARED_BYTES);

// Named barriers: one for each consumer, and one for each pair of neighbours.
constexpr int own_barrier = 1, turn_barrier = own_barrier + consumers;

// `launches.py` fills this in.
struct Arguments {
  Input a, b;
  SliceMaps d;
  EpilogueArguments epilogue;
  Schedule schedule;
  LastWave last_wave;
  int parts;                 // if above 1, the inner batch axis counts parts of K
  int steps, longer_ranges;  // each range of K has this many steps, and the first few have one more
  int prefetch_steps;
  int lead_steps;   // by which each consumer finishes a tile ahead of the next one, or 0
  int slice_steps;  // between the writes of two held slices
  int slabs_of_k;
  Strided scales_a, scales_b;  // of blocks
  Experts experts;

  INLINE void prefetch_maps() const { a.prefetch_maps(), b.prefetch_maps(), d.prefetch<tile_n>(); }
};

// A block's place in its cluster.
struct Rank {
  int m, n, k;

  INLINE static Rank own() {
    const u32 rank = cluster_blocks > 1 ? ptx::cluster_rank() : 0;
    return {int(rank % cluster_m), int(rank / cluster_m % cluster_n), int(rank / (cluster_m * cluster_n))};
  }

  INLINE u32 index() const { return m + cluster_m * (n + cluster_n * k); }

  // Masks of the blocks, this one included, that take the same rows of A, and the same columns of B.
  INLINE u16 sharing_a() const {
    u32 mask = 0;
#pragma unroll
    for (int other = 0; other < cluster_n; ++other) mask |= 1 << Rank{m, other, k}.index();
    return mask;
  }
  INLINE u16 sharing_b() const { return ((1 << cluster_m) - 1) << Rank{0, n, k}.index(); }
};

INLINE u32 first_job() { return blockIdx.x / cluster_blocks; }

// One block's tile. It may lie beyond the edge of D, and must still load its shares for its peers.
struct Tile {
  int row = 0, column = 0;
  int batch[2] = {};
  int end_token = 0;  // of its expert

  Tile() = default;
  INLINE Tile(const Arguments& arguments, Rank rank, u32 job) {
    if constexpr (grouped) {
      const ExpertTile at = arguments.experts.locate<token_stride>(job);
      row = (tokens_along_n ? at.across * cluster_m * tile_m : at.token) + rank.m * tile_m;
      column = (tokens_along_n ? at.token : at.across * cluster_n * tile_n) + rank.n * tile_n;
      batch[0] = at.expert, end_token = at.end_token;
    } else {
      const TilePosition at = arguments.schedule.locate(stream_k ? arguments.last_wave.tile(job) : job);
      row = (at.row * cluster_m + rank.m) * tile_m;
      column = (at.column * cluster_n + rank.n) * tile_n;
      batch[0] = at.batch[0], batch[1] = at.batch[1];
    }
  }

  // Nothing of this tile may be written beyond it.
  INLINE Extent extent(const EpilogueArguments& d) const {
    return {grouped && !tokens_along_n ? end_token : d.m, grouped && tokens_along_n ? end_token : d.n};
  }

  // The formula, at a place in the tile.
  INLINE Epilogue epilogue(const Arguments& arguments, int down, int right) const {
    return {arguments.epilogue, batch, row + down, column + right, extent(arguments.epilogue)};
  }
};

// The steps of K that a block multiplies, in one job.
struct Range {
  int first, steps;

  INLINE Range(const Arguments& arguments, Rank rank, u32 job) {
    const bool in_parts = !persistent && arguments.parts > 1;
    const int index = (in_parts ? Tile(arguments, rank, job).batch[0] * split : 0) + rank.k;
    first = index * arguments.steps + min(index, arguments.longer_ranges);
    steps = arguments.steps + (index < arguments.longer_ranges);
    if (const LastWave& wave = arguments.last_wave; stream_k && wave.is_piece(job)) {
      const int piece = wave.piece(job).number;
      first = piece * wave.piece_steps;
      steps = piece == wave.pieces - 1 ? arguments.steps - first : wave.piece_steps;
    }
  }
};

// Calls `work` with the number of each of this block's jobs.
template <class Work> INLINE void for_each_job(const Arguments& arguments, Work work) {
  const u32 clusters = gridDim.x / cluster_blocks;
  const u32 jobs = grouped ? arguments.experts.jobs() : arguments.last_wave.jobs;
  u32 job = first_job();
  if (grouped && job >= jobs) return;
  do {
    work(job);
    job = stream_k ? arguments.last_wave.after(job, clusters) : job + clusters;
  } while (persistent && job < jobs);
}

// A consumer thread's place, and so the place of its sums: sum 4g + 2h + e of strip s is at row(s) + 8h and
// column(g) + e of the tile.
struct Consumer {
  int index, warp;  // the warpgroup, and the warp within it

  INLINE int thread() const { return warp * warp_threads + ptx::lane(); }
  INLINE int first_row(int strip) const { return (index * strips + strip) * mma_rows; }
  INLINE int row(int strip, int lane = ptx::lane()) const {
    return first_row(strip) + 16 * warp + lane / 4;
  }
  INLINE int column(int group) const { return group * group_columns + ptx::lane() % 4 * 2; }
  INLINE void sync() const { ptx::sync_named(own_barrier + index, warpgroup_threads); }
};

using Strip = Sum[4 * groups];
using Sums = Strip[strips];

// Partial sums travel in quads: the four that a thread holds for one group of columns.
constexpr int quads = strips * groups;

template <class Strips> INLINE auto* quad_of(Strips& sums, int quad) { return &sums[quad / groups][quad % groups * 4]; }

template <class Visit> INLINE void for_each_sum(Sums& sums, Visit visit) {
  for_each_index<0, quads>([&]<int quad>() {
    Sum* const four = quad_of(sums, quad);
    visit(four[0]), visit(four[1]), visit(four[2]), visit(four[3]);
  });
}

INLINE void clear(Sums& sums) {
  for_each_sum(sums, [](Sum& sum) { sum = 0; });
}

INLINE u32 as_bits(float sum) { return __float_as_uint(sum); }
INLINE u32 as_bits(int sum) { return sum; }
INLINE uint4 as_bits(const Sum* four) {
  return {as_bits(four[0]), as_bits(four[1]), as_bits(four[2]), as_bits(four[3])};
}

INLINE void add_bits(float& sum, u32 bits) { sum += __uint_as_float(bits); }
INLINE void add_bits(int& sum, u32 bits) { sum += bits; }
INLINE void add_bits(Sum* four, uint4 bits) {
  add_bits(four[0], bits.x), add_bits(four[1], bits.y), add_bits(four[2], bits.z), add_bits(four[3], bits.w);
}
