// Loads and stores of shared memory by address.
#pragma once
#include "ptx/mbarrier.cuh"

// The block's dynamic shared memory, aligned for the widest swizzle.
template <class Element> INLINE Element* shared_array() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return reinterpret_cast<Element*>(dynamic_shared);
}
INLINE SharedAddress shared_base() { return __cvta_generic_to_shared(shared_array<u8>()); }

constexpr int swizzle_bytes = 128;  // the widest

// Where TMA keeps the byte at `offset` in a box whose rows are `row_bytes` long. Rows of 32, 64 and 128 bytes
// are swizzled, which spreads each 16-byte column over the banks. Other lengths cannot be.
constexpr u32 swizzled(u32 offset, int row_bytes) {
  const bool has_swizzle = row_bytes == 32 || row_bytes == 64 || row_bytes == 128;
  return has_swizzle ? offset ^ (offset >> 3 & (row_bytes - vector_bytes)) : offset;
}

namespace ptx {

// Stores `count` 8×8 matrices of 16-bit elements, one from each word. Lanes 8i to 8i+7 give the addresses of
// matrix i's rows, or of its columns if it is transposed.
template <int count, bool transposed> INLINE void store_matrices(SharedAddress row, const u32* words) {
  static_assert(count == 2 || count == 4);
  if constexpr (count == 4 && transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  } else if constexpr (count == 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  } else if constexpr (transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                 ::"r"(row), "r"(words[0]), "r"(words[1]) : "memory");
  }
}

// Loads four such matrices.
template <bool transposed> INLINE void load_matrices(u32* words, SharedAddress row) {
  if constexpr (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
  }
}

INLINE void store_shared(SharedAddress to, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

INLINE void store_shared(SharedAddress to, u32 first, u32 second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(first), "r"(second) : "memory");
}

INLINE void store_shared(SharedAddress to, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w) : "memory");
}

// Stores into another block of the cluster, and counts the bytes on that block's barrier.
INLINE void store_in_block(u32 rank, SharedAddress to, uint4 value, Mbarrier done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(in_block(to, rank)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
                 "r"(in_block(done.address, rank)) : "memory");
}

template <class Value> INLINE Value load_shared(SharedAddress from) {
  Value value;
  if constexpr (sizeof(Value) == 1) {
    u32 word;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
    value = word;
  } else if constexpr (sizeof(Value) == 2) {
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(value) : "r"(from) : "memory");
  } else if constexpr (is_same<Value, float>) {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  } else if constexpr (sizeof(Value) == 4) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(from) : "memory");
  } else if constexpr (is_same<Value, double>) {
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(value) : "r"(from) : "memory");
  } else if constexpr (sizeof(Value) == 8) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "r"(from) : "memory");
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w) : "r"(from) : "memory");
  }
  return value;
}

}  // namespace ptx
