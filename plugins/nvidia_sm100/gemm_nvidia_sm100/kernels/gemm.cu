// The Blackwell GEMM. Four warps of a block write D, and one thread in each of three more loads, multiplies, or
// fetches the next tile. Two blocks may form a pair, whose leader multiplies for both. If blocks of A or B
// have fp32 scales, an eighth warp copies them.
//
//   barrier              in            arrivals                                        who waits
//   stage full           the leader    each member's producer, and then their bytes    the multiplier
//   stage empty          every block   a commit from each pair that it loads for       the producer; see atoms.cuh
//   accumulator full     every block   its leader's commit                             the writers
//   accumulator empty    the leader    each writer warp of the pair                    the multiplier
//   response full        every block   the scheduler, and then the response's bytes    every role
//   response empty       block 0       every role of every block                       the scheduler
//   tile started         block 0       its producer                                    the scheduler
//   scales full          every block   each lane of the scale warp, as its copies end  the writers
//   scales empty         every block   each writer warp                                the scale warp
//   arrived              every block   the bytes of the sums over the rest of K        the writers
//   cluster              -             everyone: after the inits, after the allocation, and before the freeing
//
// Every wait on an mbarrier is bounded. Whoever waits on a ring's empty barriers drains them at the end, so that no
// block exits while an arrival is on its way to it.
#include "multiplier.cuh"
#include "producer.cuh"
#include "writer.cuh"

// A barrier for the whole cluster. It is relaxed between blocks, so a write is published only within its own block.
INLINE void meet() {
  __syncthreads();
  if constexpr (cluster_blocks > 1) ptx::cluster_arrive(), ptx::cluster_wait();
}

extern "C" __global__ __launch_bounds__(threads, 1) void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  const int warp = ptx::warp();
  const Rank rank = Rank::own();

  if (warp == producer_warp && ptx::elect()) {
    arguments.prefetch_maps();
  } else if (warp == scheduler_warp && ptx::elect()) {
    stage_ring().init(commits_per_stage, members);
    accumulator_ring().init(members * writer_warps);
    if constexpr (promoted) scale_ring().init(writer_warps, warp_threads);
    if constexpr (split > 1) SplitSum(rank).init();
    if constexpr (persistent) Jobs::init();
    ptx::fence_mbarrier_init();
  }
  meet();  // a pair may allocate only once both of its blocks have started
  if (!has_table && warp == producer_warp && ptx::elect()) Producer(arguments, rank).prefetch();
  if (warp == multiplier_warp) ptx::allocate_tensor_memory(shared_base() + allocation_offset, allocated_columns);
  meet();
  // No bounded wait may begin before this one, which can take any time. The block has all of its SM's shared memory,
  // so no block of another launch is there to want the tensor memory that it holds meanwhile.
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  const TensorAddress accumulators = ptx::load_shared<u32>(shared_base() + allocation_offset);
  if constexpr (has_table) {
    if (warp == 0) arguments.experts.write_table<token_stride>();
    __syncthreads();
  }

  if (warp < writer_warps) {
    Writer writer(arguments, rank, warp, accumulators);
    for_each_tile<Reader::warp>(arguments, rank, [&](const Tile& tile) { writer.write_tile(tile); },
                                [&](u32 job, bool) { writer.clear_unused_tokens(job * cluster_blocks + rank.index()); });
    writer.close();
  } else if (warp == producer_warp) {
    if (ptx::elect()) {
      Producer producer(arguments, rank);
      for_each_tile<Reader::thread>(arguments, rank, [&](const Tile& tile) { producer.load_tile(tile); },
                                    [&](u32, bool is_empty) { if (is_empty) producer.announce(); });
      producer.close();
    }
  } else if (warp == multiplier_warp) {
    Multiplier multiplier(rank, accumulators);
    if (rank.is_leader() && ptx::elect()) {
      for_each_tile<Reader::thread>(arguments, rank, [&](const Tile& tile) { multiplier.multiply_tile(tile); });
      multiplier.close();
    }
  } else if (warp == scale_warp) {
    if constexpr (promoted) {
      ScaleCopier copier;
      for_each_tile<Reader::warp>(arguments, rank, [&](const Tile& tile) { copier.copy_tile(arguments, tile); });
    }
  } else if (persistent && rank.index() == 0 && ptx::elect()) {
    Jobs().fetch_all();
  }

  meet();  // both members have read their last sums
  ptx::fence_tensor_after_sync();  // before the freeing
  if (warp == multiplier_warp) ptx::free_tensor_memory(accumulators, allocated_columns);
}
