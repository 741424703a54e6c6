// The kernel's compile-time shape. `geometry.py` works out every size, and passes them in as macros.
#pragma once
#include "experts.cuh"
#include "panel.cuh"
#include "ring.cuh"
#include "slices.cuh"

using Sum = GEMM_SUM;

constexpr int mma_rows = 64;  // of one wgmma

constexpr int tile_m = GEMM_TILE_M, tile_n = GEMM_TILE_N;
constexpr int consumers = GEMM_CONSUMERS;                      // warpgroups, each with its own rows within its team
constexpr int teams = GEMM_TEAMS;                              // each has the whole tile, and its own slabs of a stage
constexpr int strips = tile_m * teams / consumers / mma_rows;  // wgmmas down one consumer's rows
constexpr int groups = tile_n / group_columns;
constexpr int consumer_threads = consumers * warpgroup_threads;
static_assert(strips * consumers * mma_rows == tile_m * teams && groups * group_columns == tile_n);

// A tile's columns of D. For a gate, the first half of its sums and then the up half cover the same ones.
constexpr int tile_columns = tile_n / halves, half_groups = groups / halves;
static_assert(half_groups * halves == groups && (halves == 1 || GEMM_SPLIT == 1));

// Whether it is a gate's gradient that loads `z_in` as `saved_slices.cuh` has it.
constexpr bool loads_saved = GEMM_SLICED > outputs;

// Those of `gather_warp.cuh`, or 0 if A's rows are not taken by index.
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

constexpr int token_stride = tokens_along_n ? tile_columns * cluster_n : tile_m * cluster_m;
static_assert(!has_table || (persistent && !stream_k));

using PanelA = Panel<GEMM_A_ELEMENT, GEMM_A_LINES, GEMM_A_K_MAJOR, cluster_n, 0>;
using PanelB = Panel<GEMM_B_ELEMENT, GEMM_B_LINES, GEMM_B_K_MAJOR, cluster_m, PanelA::bytes>;
static_assert(PanelA::slab_k == PanelB::slab_k, "wgmma takes both panels as they lie");
constexpr int slab_bytes = PanelA::bytes + PanelB::bytes;
constexpr int stage_bytes = GEMM_STAGE_BYTES;
static_assert(GEMM_PACKED || stage_bytes == slabs * slab_bytes);

// Shared memory: the ring at 0, then these.
constexpr int staging_offset = stages * stage_bytes;
constexpr int barriers_offset = GEMM_BARRIERS_OFFSET;
static_assert(barriers_offset + Ring<stages>::barrier_bytes + ptx::Mbarrier::bytes <= GEMM_SHARED_BYTES);

// Named barriers: one for each consumer, and one for each pair of neighbours.
constexpr int own_barrier = 1, turn_barrier = own_barrier + consumers;
