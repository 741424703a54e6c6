// Who a thread is, and how threads, blocks and grids wait for each other.
#pragma once
#include "types.cuh"

constexpr int warp_threads = 32;
constexpr int warpgroup_warps = 4;
constexpr int warpgroup_threads = warpgroup_warps * warp_threads;

// An offset in the shared window, as PTX takes it.
using SharedAddress = u32;

namespace ptx {

INLINE int lane() { return threadIdx.x % warp_threads; }

// For a value that is the same in all of a full warp. The shuffle tells the compiler so, and it then keeps
// the value in a uniform register instead of working it out again at each use.
INLINE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

// The same value, for a full warp. ptxas cannot see through the shuffle, and so keeps the value in a register.
template <class Value> INLINE Value opaque(Value value) { return __shfl_sync(~0u, value, lane()); }

// For a full warp. Every lane gets the same sum, added in the same order.
template <class Value> INLINE Value warp_sum(Value value) {
#pragma unroll
  for (int distance = warp_threads / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

INLINE int warp() { return uniform(threadIdx.x / warp_threads); }

// True in one lane of a full warp, and always the same one. Unlike `lane() == 0`, this tells the compiler
// that a single thread follows, so it does not wrap each TMA instruction in a loop over lanes.
INLINE bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Barrier 0 is __syncthreads().
INLINE void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same offset in another block of the cluster.
INLINE SharedAddress in_block(SharedAddress address, u32 rank) {
  SharedAddress remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Publishes no writes: the releasing form costs a GPU-wide memory barrier.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

#if __CUDA_ARCH__ >= 900
// Waits until the kernel ahead in the stream has ended, and its writes are visible.
INLINE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_grid_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
// On an older card, no kernel starts before the one ahead of it has ended.
INLINE void wait_for_previous_grid() {}
INLINE void let_next_grid_start() {}
#endif

// Each is executed by a whole warpgroup.
template <int count> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}
template <int count> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// Ticks every 2^32 ns, which is about 4.3 s.
INLINE u32 coarse_time() {
  u32 ticks;
  asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(ticks));
  return ticks;
}

}  // namespace ptx
