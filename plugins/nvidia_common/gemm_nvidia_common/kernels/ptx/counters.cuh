// Counting in global memory, and telling several warps the outcome.
#pragma once
#include "types.cuh"

namespace ptx {

INLINE u64 load_acquire(const u64* from) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

INLINE u64 compare_and_swap(u64* at, u64 expected, u64 desired) {
  u64 found;
  asm volatile("atom.acq_rel.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(found) : "l"(at), "l"(expected), "l"(desired) : "memory");
  return found;
}

// A named barrier that also tells whether any of its threads voted true.
INLINE bool sync_named_any(int barrier, int threads, bool vote) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(barrier), "r"(threads), "r"(u32(vote)) : "memory");
  return any;
}

}  // namespace ptx
