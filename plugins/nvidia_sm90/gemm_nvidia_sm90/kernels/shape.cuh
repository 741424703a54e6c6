// The kernel's compile-time shape. `geometry.py` works out every size, and passes them in as macros.
//
//   tile    the part of D that a block sums at one time
//   strip   64 rows of a tile: the height of one wgmma
//   group   8 columns of a strip, of which each thread holds four sums
//   slab    128 bytes of K, for all the rows of A and the columns of B that a tile needs
//   panel   A's or B's part of a slab
//   stage   a place in the ring, which holds one or more slabs
//   step    one turn of the loop over K, which uses up one stage
#pragma once
#include "experts.cuh"
#include "panel.cuh"
#include "ring.cuh"
#include "slices.cuh"

using Sum = GEMM_SUM;

constexpr int mma_rows = 64;  // of one wgmma

constexpr int tile_m = GEMM_TILE_M, tile_n = GEMM_TILE_N;

// Consumers are warpgroups. Those of a team divide the tile's rows. Packed weights may have two teams, which each sum
// the whole tile over their own slabs of a stage.
constexpr int consumers = GEMM_CONSUMERS, teams = GEMM_TEAMS;
constexpr int strips = tile_m * teams / consumers / mma_rows;  // of each consumer
constexpr int groups = tile_n / group_columns;
constexpr int consumer_threads = consumers * warpgroup_threads;
static_assert(strips * consumers * mma_rows == tile_m * teams && groups * group_columns == tile_n);

// A tile's columns of D. For a gate, the first half of its sums and then the up half cover the same ones.
constexpr int tile_columns = tile_n / halves, half_groups = groups / halves;
static_assert(half_groups * halves == groups && (halves == 1 || GEMM_SPLIT == 1));

// Whether each slab is summed afresh and then added in fp32, since the tensor cores' own sums would be too coarse.
constexpr bool promoted = GEMM_PROMOTED;

// Whether it is a gate's gradient, and `saved_slices.cuh` loads its `z_in`.
constexpr bool loads_saved = GEMM_SLICED > outputs;

// The warps that copy A's rows by index, in `gather_warp.cuh`, or 0.
constexpr int gather_warps = GEMM_GATHER_WARPS;

// What fills the ring: TMA, or so many warpgroups of `thread_loads.cuh`.
enum class Load { tma, pair, element };
constexpr Load load_path = Load::GEMM_LOAD;
constexpr int loader_groups = GEMM_LOADER_GROUPS;

// Whether any of a stage comes by cp.async, which the tensor cores see only after a fence.
constexpr bool has_copies = gather_warps > 0 || load_path == Load::pair;

// A stage holds `slabs` slabs, each a panel of A and then one of B. Packed weights have no panel of A.
constexpr int slabs = GEMM_SLABS;
constexpr int stages = GEMM_STAGES;

// The stages that the host counts as one step of K: for true fp32, one for each limb.
constexpr int limbs = GEMM_LIMBS;

// A cluster is cluster_m by cluster_n tiles, `split` times over, with the rank counting down M first.
constexpr int cluster_m = GEMM_CLUSTER_M, cluster_n = GEMM_CLUSTER_N, split = GEMM_SPLIT;
constexpr int cluster_blocks = cluster_m * cluster_n * split;

// Whether a block goes on to further jobs, and whether the last of them may be pieces of tiles.
constexpr bool persistent = GEMM_PERSISTENT, stream_k = GEMM_STREAM_K;
static_assert(persistent ? split == 1 : !stream_k);
static_assert(teams == 1 || (teams == consumers && split > 1));

// The tokens of an expert that one cluster covers.
constexpr int token_stride = tokens_along_n ? tile_columns * cluster_n : tile_m * cluster_m;
static_assert(!has_table || (persistent && !stream_k));

using PanelA = Panel<GEMM_A_ELEMENT, GEMM_A_LINES, GEMM_A_K_MAJOR, cluster_n, 0>;
using PanelB = Panel<GEMM_B_ELEMENT, GEMM_B_LINES, GEMM_B_K_MAJOR, cluster_m, PanelA::bytes>;
static_assert(PanelA::slab_k == PanelB::slab_k, "wgmma takes both panels as they lie");
constexpr int slab_bytes = PanelA::bytes + PanelB::bytes;
constexpr int stage_bytes = GEMM_STAGE_BYTES;
static_assert(GEMM_PACKED || stage_bytes == slabs * slab_bytes);

// Shared memory: the ring, the staging buffers or a split's inbox, any block scales, the barriers, the experts' table.
constexpr int staging_offset = stages * stage_bytes;
constexpr int barriers_offset = GEMM_BARRIERS_OFFSET;
static_assert(barriers_offset + Ring<stages>::barrier_bytes + ptx::Mbarrier::bytes <= GEMM_SHARED_BYTES);

INLINE SharedAddress stage_address(int stage) { return shared_base() + stage * stage_bytes; }

// Named barriers: one for each consumer, and one for each pair of neighbours.
constexpr int own_barrier = 1, turn_barrier = own_barrier + consumers;
