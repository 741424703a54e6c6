// cp.async: small copies from global to shared memory, which a thread starts and does not wait for.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

// Vectors go past L1, since no other block of the SM is likely to want them. Smaller copies cannot.
template <int size> INLINE void copy_async(SharedAddress to, const u8* from) {
  if constexpr (size == vector_bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(size) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(size) : "memory");
  }
}

// Reads only `bytes`, and fills the rest with zeros.
template <int size> INLINE void copy_async(SharedAddress to, const u8* from, int bytes) {
  if constexpr (size == vector_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(size), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(size), "r"(bytes) : "memory");
  }
}

// The same for all of a word or none, which takes fewer instructions.
INLINE void copy_word_or_zero(SharedAddress to, const u8* from, bool reads) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, skip; }"
               ::"r"(to), "l"(from), "r"(u32(reads)) : "memory");
}

// For data that cp.async cannot take. As a 16-bit value it would cost an instruction, which would wait for the load.
INLINE u32 load_half_word(const u8* from) {
  u32 word;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

// The address of `words[index]`, in one instruction. The compiler would keep a repeated index in two registers.
INLINE const u8* word_at(const void* words, int index) {
  const u8* address;
  asm("mad.wide.s32 %0, %1, 4, %2;" : "=l"(address) : "r"(index), "l"(words));
  return address;
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's newest `pending` groups have landed.
template <int pending> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// One of the barrier's expected arrivals, made when all of this thread's copies so far have landed.
INLINE void arrive_when_copied(Mbarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

}  // namespace ptx
