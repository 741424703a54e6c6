// The Hopper GEMM. A block has `consumers` warpgroups that multiply, followed by one producer warp that loads.
// The warps after the producer's copy any block scales, or gather the rows of A. Where rows do not start on 16 bytes,
// whole warpgroups may load in the producer's place. `shape.cuh` defines the words for the parts of a tile.
//
//   barrier        arrivals                                             who waits
//   full[stage]    the producer, copying warps, and the stage's bytes   the consumers
//   empty[stage]   each consumer warp of each block that we load for    whoever writes to the stage next
//   turn[c]        consumer c, on issuing the last step of a tile       consumer c + 1
//   own[c]         consumer c, on staging a slice or leaving a piece    consumer c
//   arrived        the partial sums from the other splits of K          the consumers
//   loaded[c]      consumer c, and the bytes of a gate's saved slices   consumer c
//   cluster        at the start, once the barriers exist                everyone
//   cluster        if a split's inbox is in the ring, once it is free   everyone
//
// Only the producer's waits have a time limit, because a trap in the consumers' branch makes ptxas ignore the registers
// that setmaxnreg grants them. The producer stays to the end, so it traps wherever a deadlock begins.
#include "gather_warp.cuh"
#include "mainloop.cuh"
#include "piece_sum.cuh"
#include "scale_warp.cuh"
#include "set_up.cuh"
#include "split_sum.cuh"
#include "staged_output.cuh"

// If these are set, the producer is a whole warpgroup, and hands most of its registers to the consumers.
constexpr int consumer_registers = GEMM_CONSUMER_REGISTERS, producer_registers = GEMM_PRODUCER_REGISTERS;

#if GEMM_LOADER_GROUPS
INLINE void produce(const Arguments& arguments, Ring<stages> ring, Rank rank) {
  SetUp::wait();
  ThreadLoader(arguments, ring, ptx::warp() / warpgroup_warps - consumers).run(rank);
}
#else
// The producer finds its first tile during the set-up, unless that takes the experts' table.
INLINE void produce(const Arguments& arguments, Ring<stages> ring, Rank rank) {
  ring.barriers = ptx::uniform(ring.barriers);  // or each step reads the block's rank again, to find its shared memory
  if constexpr (has_table) SetUp::wait();
  for_each_job(arguments, [&](u32 job) {
    const Producer producer(arguments, rank, job);
    if (!has_table && (!persistent || job == first_job())) SetUp::wait();
    producer.load_tile(ring);
  });
  ring.drain();
}
#endif

// A tile's held slices are written one by one during the next tile's mainloop, and `flush` writes any that are left.
template <class Output> INLINE void consume(const Arguments& arguments, Mainloop mainloop, Rank rank) {
  Output output(arguments, mainloop.consumer);
  for_each_job(arguments, [&](u32 job) {
    Sums sums;
    const Tile tile = tile_around(arguments, rank, job, [&] {
      mainloop.start_tile(sums, arguments, rank, job, [&] { output.write_one_held(); });
    });
    output.make_room(mainloop.position());
    ptx::wait_for_previous_grid();
    const Pieces pieces(arguments, mainloop.consumer, rank, job);
    mainloop.finish_tile(sums);
    output.flush();
    if (pieces.complete(sums, tile)) output.take(sums, tile);
  });
  output.close();
  if constexpr (grouped) clear_unused_tokens(arguments, mainloop.consumer);
}

// A block that shares its tile's K with the others of its cluster has only that one job.
INLINE void consume_split(const Arguments& arguments, Mainloop mainloop, SplitSum split_sum) {
  Sums sums;
  const Tile tile = tile_around(arguments, split_sum.rank, first_job(), [&] {
    mainloop.start_tile(sums, arguments, split_sum.rank, first_job(), [] {});
  });
  ptx::wait_for_previous_grid();
  mainloop.finish_tile(sums);
  split_sum.send(sums, mainloop.consumer);
  split_sum.sum_and_write(arguments, mainloop.consumer, tile);
}

extern "C" __global__ __launch_bounds__(GEMM_THREADS, GEMM_BLOCKS_PER_SM)
void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  constexpr int producer_warp = consumers * warpgroup_warps;
  constexpr bool producer_is_alone = GEMM_THREADS == consumer_threads + warp_threads;
  const int warp = ptx::warp();
  const Rank rank = Rank::own();
  const Ring<stages> ring{shared_base() + barriers_offset};
  const SplitSum split_sum{{ring.barriers + ring.barrier_bytes}, rank};

  if (warp >= producer_warp) {
    SetUp::arrive();
    if constexpr (producer_registers > 0) ptx::shrink_registers<producer_registers>();
    if (producer_is_alone || loader_groups > 0 || warp == producer_warp) {
      produce(arguments, ring, rank);
    } else {
      SetUp::wait();  // even in a warp that has no scales to copy
      if constexpr (scale_warps > 0) copy_scales(arguments, ring, rank, warp - producer_warp);
      if constexpr (gather_warps > 0) {
        if (const int index = warp - producer_warp - 1; index < gather_warps) GatherWarp(arguments, ring, index).run(rank);
      }
    }
    __syncwarp();
    if constexpr (split > 1) split_sum.watch();
  } else {
    set_up(arguments, ring, split_sum, warp);
    if constexpr (consumer_registers > 0) ptx::grow_registers<consumer_registers>();
    const Mainloop mainloop(arguments, ring, Consumer::of(warp), rank);
    if constexpr (split > 1) {
      consume_split(arguments, mainloop, split_sum);
    } else if constexpr (store_path == Store::direct) {
      consume<DirectOutput>(arguments, mainloop, rank);
    } else {
      consume<StagedOutput>(arguments, mainloop, rank);
    }
  }
}
