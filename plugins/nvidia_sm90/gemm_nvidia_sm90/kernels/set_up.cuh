// What a block does before its first load. A launch ends later by whatever delays that load, so all of this falls to
// consumers' warps, which do not share the producer's scheduler.
#pragma once
#include "mainloop.cuh"
#include "scale_warp.cuh"
#include "split_sum.cuh"
#if GEMM_LOADER_GROUPS
#include "saved_slices.cuh"
#include "thread_loads.cuh"
#else
#include "producer.cuh"
#endif

// Nobody may use the barriers, or the experts' table, before they have been set up. Each warp arrives, and then waits.
struct SetUp {
  INLINE static void arrive() {
    if constexpr (cluster_blocks > 1) ptx::cluster_arrive();
  }
  // The cluster's barrier publishes the fenced mbarriers, and no other write, such as the experts' table.
  INLINE static void wait() {
    if constexpr (has_table || cluster_blocks == 1) ptx::sync_named(0, GEMM_THREADS);
    if constexpr (cluster_blocks > 1) ptx::cluster_wait();
  }
};

// Every consumer warp calls this, and warps 1 to 3 each have a task. The last two branches must stay apart: as one chain
// of `else if`, they make ptxas take the mainloop off the uniform registers.
INLINE void set_up(const Arguments& arguments, Ring<stages> ring, SplitSum split_sum, int warp) {
  if (warp == 1 && ptx::elect()) {
    constexpr int fills_per_stage = loader_groups ? warpgroup_threads : 1 + (scale_warps + gather_warps) * warp_threads;
    ring.init(releases_per_stage, fills_per_stage);
    if constexpr (split > 1) split_sum.init();
    if constexpr (loads_saved) SavedSlices::init();
    ptx::fence_mbarrier_init();
  } else if (warp == 2 && ptx::elect()) {
    arguments.prefetch_maps();
  } else if (has_table && warp == 3) {
    ptx::wait_for_previous_grid();
    arguments.experts.write_table<token_stride>();
  }
  __syncwarp();
  SetUp::arrive();
  SetUp::wait();

  if (warp == 2 && ptx::elect()) arguments.prefetch_slice_maps();
  __syncwarp();
#if !GEMM_LOADER_GROUPS
  if (!has_table && warp == 3 && ptx::elect()) {
    Producer(arguments, split_sum.rank, first_job()).prefetch(arguments.prefetch_steps);
  }
  __syncwarp();
#endif
}
