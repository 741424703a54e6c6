// A barrier in shared memory. A phase ends when its arrivals and its expected bytes have all come in.
#pragma once
#include "ptx/threads.cuh"

// A bounded wait traps after this many ticks of ptx::coarse_time(), so that a deadlock does not hang the GPU.
// 0 waits for ever, as a debugger needs.
#ifndef GEMM_WAIT_TICKS
#define GEMM_WAIT_TICKS 4
#endif

namespace ptx {

struct Mbarrier {
  static constexpr int bytes = 8;
  SharedAddress address;

  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  // Not a release at cluster scope, which would cost a GPU-wide memory barrier: it must publish no data.
  INLINE void arrive_in_block(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }

  INLINE void arrive_expecting(int byte_count) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(byte_count)
                 : "memory");
  }

  INLINE void arrive_expecting_in_block(u32 rank, int byte_count) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(in_block(address, rank)),
                 "r"(byte_count) : "memory");
  }

  // Suspends the thread for a short while at most.
  INLINE bool try_wait(u32 parity) const {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(address), "r"(parity) : "memory");
    return ended;
  }

  // Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  INLINE void wait(u32 parity) const {
    while (!try_wait(parity)) {}
  }

  // The same, but a deadlock traps. A trap makes ptxas ignore the registers that setmaxnreg has granted, so
  // threads that have grown theirs use `wait`, and some other thread must be waiting on them with this.
  INLINE void wait_bounded(u32 parity) const {
    if (try_wait(parity)) return;
    const u32 start = coarse_time();
    while (!try_wait(parity)) {
      if (GEMM_WAIT_TICKS && coarse_time() - start > GEMM_WAIT_TICKS) __trap();
    }
  }
};

// Follows the inits, and comes before the barrier that lets other threads and the TMA unit use them.
INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace ptx
