// Persistent scheduling by cluster launch control. The grid has a cluster for each job. One that is running cancels
// one that has not started, and takes its job, until none is left. The answer goes to every block, through a ring.
#pragma once
#include "shape.cuh"

// K is split only where every cluster runs at once, so there each keeps to its own job.
constexpr bool persistent = split == 1;

namespace ptx {

// The response's bytes count on `done`. In a cluster, both go to the same places in every block.
INLINE void try_cancel(SharedAddress response, Mbarrier done) {
  if constexpr (cluster_blocks > 1) {
    asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
                 ".multicast::cluster::all.b128 [%0], [%1];" ::"r"(response), "r"(done.address) : "memory");
  } else {
    asm volatile("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%0], [%1];"
                 ::"r"(response), "r"(done.address) : "memory");
  }
}

// The index of the cancelled cluster's first block, or -1 if none was left.
INLINE int cancelled_block(SharedAddress response) {
  int block = -1;
  asm volatile("{ .reg .b128 response; .reg .pred p; ld.shared.b128 response, [%1];"
               " clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, response;"
               " @p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, response; }"
               : "+r"(block) : "r"(response) : "memory");
  return block;
}

}  // namespace ptx

// Who reads the responses for a role: one thread, or a whole warp.
enum class Reader { thread, warp };

class Jobs {
 public:
  INLINE static void init() {
    constexpr int producers = cluster_blocks, multipliers = cluster_blocks / members, schedulers = 1;
    Jobs().ring.init(producers + multipliers + cluster_blocks * (writer_warps + promoted) + schedulers);
    started().init(1);
  }

  // The next job is asked for only when loads for the one before begin. Sooner, the first clusters would take more
  // than their share of a small grid.
  INLINE static ptx::Mbarrier started() { return {shared_base() + started_offset}; }

  // The scheduler. It must not ask again after a failure.
  INLINE void fetch_all() {
    u32 parity = 0;
    do {
      started().wait_bounded(parity);
      parity ^= 1;
      ring.wait_until_empty();
      for (u32 rank = 0; rank < cluster_blocks; ++rank) arrive_expecting_at(rank, ring.full(), response_bytes);
      ptx::try_cancel(response(), ring.full());
    } while (next<Reader::thread>() >= 0);
    ring.drain();  // until all jobs have been read
  }

  // The next job's first block, or -1.
  template <Reader reader> INLINE int next() {
    ring.wait_until_full_bounded();
    const int block = ptx::cancelled_block(response());
    ptx::fence_shared_for_async();
    if constexpr (reader == Reader::warp) __syncwarp();
    if (reader == Reader::thread || ptx::lane() == 0) arrive_at(0, ring.empty());
    ring.advance();
    return block;
  }

 private:
  Ring<responses> ring{shared_base() + response_barriers_offset};

  INLINE SharedAddress response() const { return shared_base() + responses_offset + ring.stage * response_bytes; }
};

// With experts as rows, the grid has a job for each tile that any offsets could make, and some are empty. `begin` is
// called for every job, and `work` only with a tile.
template <Reader reader, class Work, class Begin>
INLINE void for_each_tile(const Arguments& arguments, Rank rank, Work work, Begin begin) {
  Jobs jobs;
  for (int block = blockIdx.x; block >= 0; block = persistent ? jobs.next<reader>() : -1) {
    const u32 job = u32(block) / cluster_blocks;
    const bool is_empty = grouped && job >= arguments.experts.jobs();
    begin(job, is_empty);
    if (!is_empty) work(Tile(arguments, rank, job));
  }
}

template <Reader reader, class Work> INLINE void for_each_tile(const Arguments& arguments, Rank rank, Work work) {
  for_each_tile<reader>(arguments, rank, work, [](u32, bool) {});
}
