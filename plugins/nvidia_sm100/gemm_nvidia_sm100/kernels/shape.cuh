// The kernel's compile-time shape. `geometry.py` works out every size, and `launches.py` passes them as macros.
#pragma once
#include "experts.cuh"
#include "k_ranges.cuh"
#include "limbs.cuh"
#include "panel.cuh"
#include "ring.cuh"
#include "scheduler.cuh"
#include "slices.cuh"

using Sum = GEMM_SUM;

constexpr int writer_warps = warpgroup_warps;  // each reaches its own quarter of tensor memory
constexpr int producer_warp = writer_warps, multiplier_warp = producer_warp + 1, scheduler_warp = producer_warp + 2;
constexpr int writers_barrier = 1;

// Whether blocks of A or B have fp32 scales, which take a warp of their own.
constexpr bool promoted = GEMM_PROMOTED;
constexpr int scale_warp = scheduler_warp + 1, threads = GEMM_THREADS;
static_assert(threads == (scale_warp + promoted) * warp_threads);

// The stages that the host counts as one step of K: for true fp32, one for each limb.
constexpr int limbs = GEMM_LIMBS;

// Whether A and B are packed, with 8-bit scales that the tensor cores apply.
constexpr bool block_scaled = GEMM_ATOMS > 0;

// A block has `tile_m` rows of A and of D. The members are the blocks that share an MMA: one, or the two of a pair,
// which lie one above the other, and each hold half of B.
constexpr int members = GEMM_MEMBERS;
constexpr int tile_m = 128, tile_n = GEMM_TILE_N;
// A gate's half of the sums, and then the up half, cover the same columns of D. In a pair, each member holds one.
constexpr int tile_columns = tile_n / halves;
// A cluster has tiles down M and along N, and `split` blocks for each, which divide its K.
constexpr int cluster_m = GEMM_CLUSTER_M, cluster_n = GEMM_CLUSTER_N, split = GEMM_SPLIT;
constexpr int cluster_blocks = cluster_m * cluster_n * split;
constexpr int pairs_m = cluster_m / members;
static_assert(pairs_m * members == cluster_m);

constexpr int token_stride = tile_m * cluster_m;  // of experts: the tokens of one cluster's tile
static_assert(!has_table || (split == 1 && !tokens_along_n && !block_scaled));

using PanelA = Panel<GEMM_A_ELEMENT, GEMM_A_LINES, GEMM_A_K_MAJOR, cluster_n, 0>;
using PanelB = Panel<GEMM_B_ELEMENT, GEMM_B_LINES, GEMM_B_K_MAJOR, pairs_m, PanelA::bytes>;
static_assert(PanelA::slab_k == PanelB::slab_k, "an MMA takes both panels as they lie");
constexpr int stages = GEMM_STAGES, stage_bytes = PanelA::bytes + PanelB::bytes;
constexpr int step_mmas = swizzle_bytes / mma_k_bytes;
constexpr int commits_per_stage = pairs_m + cluster_n - 1;  // one from each pair that a block loads for

// Tensor memory: one accumulator is written out while another is summed into.
constexpr int accumulator_count = GEMM_ACCUMULATORS, allocated_columns = GEMM_ALLOCATED_COLUMNS;
static_assert(accumulator_count * tile_n <= allocated_columns);

// Shared memory: the ring at 0, then these.
constexpr int staging_buffers = 2, buffer_bytes = tile_m / slice_rows * slice_bytes;
constexpr int responses = 2, response_bytes = 16;
constexpr int staging_offset = stages * stage_bytes;
constexpr int scales_offset = GEMM_SCALES_OFFSET;
static_assert(store_path == Store::direct || staging_offset + staging_buffers * buffer_bytes <= scales_offset);
constexpr int scale_stages = GEMM_SCALE_STAGES, scale_stage_bytes = GEMM_SCALE_STAGE_BYTES;
constexpr int responses_offset = scales_offset + scale_stages * scale_stage_bytes;
constexpr int stage_barriers_offset = responses_offset + responses * response_bytes;
constexpr int accumulator_barriers_offset = stage_barriers_offset + Ring<stages>::barrier_bytes;
constexpr int response_barriers_offset = accumulator_barriers_offset + Ring<accumulator_count>::barrier_bytes;
constexpr int scale_barriers_offset = response_barriers_offset + Ring<responses>::barrier_bytes;
constexpr int started_offset = scale_barriers_offset + promoted * Ring<scale_stages>::barrier_bytes;
constexpr int arrived_offset = started_offset + ptx::Mbarrier::bytes;
constexpr int allocation_offset = arrived_offset + ptx::Mbarrier::bytes;
static_assert(allocation_offset + sizeof(u32) <= GEMM_TABLE_OFFSET && GEMM_TABLE_OFFSET <= GEMM_SHARED_BYTES);

INLINE Ring<stages> stage_ring() { return {shared_base() + stage_barriers_offset}; }
INLINE Ring<accumulator_count> accumulator_ring() { return {shared_base() + accumulator_barriers_offset}; }
INLINE Ring<scale_stages> scale_ring() { return {shared_base() + scale_barriers_offset}; }

// `launches.py` fills this in.
struct Arguments {
  Input a, b[GEMM_HALVES];
  TensorMap atoms_a, atoms_b[GEMM_HALVES];
  SliceMaps d[GEMM_OUTPUTS];
  EpilogueArguments epilogue;
  Schedule schedule;
  KRanges ranges;
  Strided scales_a, scales_b[GEMM_HALVES];  // those in fp32: of blocks, or NVFP4's multiplier and divisor
  int prefetch_steps;
  Experts experts;
  Originals originals;  // of limbs

  INLINE void prefetch_maps() const {
    a.prefetch_maps();
    for (const Input& half : b) half.prefetch_maps();
    if constexpr (block_scaled) {
      ptx::prefetch_map(atoms_a);
      for (const TensorMap& half : atoms_b) ptx::prefetch_map(half);
    }
    for (const SliceMaps& output : d) output.prefetch<tile_columns>();
  }
};

// A block's place in its cluster, counting down M first and along K last. Masks have a bit for each block, this one included.
struct Rank {
  int m, n, k;

  INLINE static Rank own() {
    const u32 rank = cluster_blocks > 1 ? ptx::cluster_rank() : 0;
    return {int(rank % cluster_m), int(rank / cluster_m % cluster_n), split > 1 ? int(rank / (cluster_m * cluster_n)) : 0};
  }

  INLINE u32 index() const { return m + cluster_m * (n + cluster_n * k); }
  INLINE int member() const { return m % members; }
  INLINE bool is_leader() const { return member() == 0; }
  INLINE u32 leader() const { return index() - member(); }

  INLINE u16 pair() const { return every(1, members) << leader(); }
  INLINE u16 sharing_a() const { return every(cluster_m, cluster_n) << Rank{m, 0, k}.index(); }
  INLINE u16 sharing_b() const { return every(members, pairs_m) << Rank{member(), n, k}.index(); }

  // For a leader: the blocks that load for either member of its pair.
  INLINE u16 feeding_pair() const { return (sharing_a() | sharing_b()) * every(1, members); }

 private:
  // A mask of `count` bits, `spacing` apart.
  static constexpr u32 every(int spacing, int count) { return ((1 << spacing * count) - 1) / ((1 << spacing) - 1); }
};

// One block's tile, and its steps of K. It may lie beyond the edge of D, and must still load for its peers.
struct Tile {
  int row, column;
  int batch[2];
  KRange range;
  int end_token = 0;  // of its expert, if tokens are rows
  TokenRun terms{};   // of its expert, if tokens run along K

  INLINE Tile(const Arguments& arguments, Rank rank, u32 job) {
    if constexpr (grouped) {
      const ExpertTile at = arguments.experts.locate<token_stride>(job);
      row = at.token + rank.m * tile_m, column = (at.across * cluster_n + rank.n) * tile_columns;
      batch[0] = at.expert, batch[1] = 0, end_token = at.end_token;
      range = arguments.ranges.at(0);
      return;
    }
    const TilePosition at = arguments.schedule.locate(job);
    row = (at.row * cluster_m + rank.m) * tile_m;
    column = (at.column * cluster_n + rank.n) * tile_columns;
    batch[0] = at.batch[0], batch[1] = at.batch[1];
    range = arguments.ranges.at((arguments.ranges.parts > 1 ? batch[0] * split : 0) + rank.k);
    range.first *= limbs, range.steps *= limbs;
    if constexpr (tokens_along_k) {
      terms = arguments.experts.tokens_of(batch[0]);
      range = {0, terms.steps(PanelA::slab_k)};
    }
  }

  // Nothing of this tile may be written beyond it.
  INLINE Extent extent(const EpilogueArguments& d) const { return {grouped ? end_token : d.m, d.n}; }
};

// Arrives on the barrier at the same place in a block of the cluster.
INLINE void arrive_at(u32 rank, ptx::Mbarrier barrier) {
  if constexpr (cluster_blocks > 1) {
    barrier.arrive_in_block(rank);
  } else {
    barrier.arrive();
  }
}

INLINE void arrive_expecting_at(u32 rank, ptx::Mbarrier barrier, int bytes) {
  if constexpr (cluster_blocks > 1) {
    barrier.arrive_expecting_in_block(rank, bytes);
  } else {
    barrier.arrive_expecting(bytes);
  }
}
