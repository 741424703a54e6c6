// The fifth generation of tensor cores, and their memory: 128 lanes by 512 columns of 32 bits in each block.
#pragma once
#include "shape.cuh"

// lane << 16 | column.
using TensorAddress = u32;
constexpr int tensor_lane = 1 << 16;
constexpr int row_run = 16;  // the columns that `load_tensor_rows` and `store_tensor_rows` move

// Where a block-scaled MMA finds its scales: the columns of A's and of B's, and the first byte of each cell.
struct MmaScales {
  TensorAddress a, b;
  u32 byte;
};

#define GEMM_QUOTE_(text) #text
#define GEMM_QUOTE(text) GEMM_QUOTE_(text)
#define GEMM_GROUP ".cta_group::" GEMM_QUOTE(GEMM_MEMBERS)

namespace ptx {

// By one whole warp in each member of the pair. The address is written to shared memory at `result`.
INLINE void allocate_tensor_memory(SharedAddress result, u32 columns) {
  asm volatile("tcgen05.alloc" GEMM_GROUP ".sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(result),
               "r"(columns) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit" GEMM_GROUP ".sync.aligned;");
}

INLINE void free_tensor_memory(TensorAddress first, u32 columns) {
  asm volatile("tcgen05.dealloc" GEMM_GROUP ".sync.aligned.b32 %0, %1;" ::"r"(first), "r"(columns) : "memory");
}

// By one thread, for the whole pair. Each descriptor names the same place in both members.
INLINE void mma(TensorAddress sums, u64 a, u64 b, u32 instruction, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0;"
               " tcgen05.mma" GEMM_GROUP ".kind::" GEMM_QUOTE(GEMM_KIND) " [%0], %1, %2, %3, p; }"
               ::"r"(sums), "l"(a), "l"(b), "r"(instruction), "r"(u32(accumulate)) : "memory");
}

// The same with block scales. Their first byte goes into the descriptor twice, for A and for B.
INLINE void mma(TensorAddress sums, u64 a, u64 b, u32 instruction, bool accumulate, MmaScales scales) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0;"
               " tcgen05.mma" GEMM_GROUP ".kind::" GEMM_QUOTE(GEMM_KIND) " [%0], %1, %2, %3, [%5], [%6], p; }"
               ::"r"(sums), "l"(a), "l"(b), "r"(instruction | scales.byte << 29 | scales.byte << 4),
                 "r"(u32(accumulate)), "r"(scales.a), "r"(scales.b) : "memory");
}

// 32 rows of 16 bytes, to the lanes of every warp. Each member of the pair copies from its own shared memory.
INLINE void copy_atom(TensorAddress to, SharedAddress from) {
  constexpr u64 eight_rows_bytes = 8 * vector_bytes, version = 1;
  const u64 descriptor = (from & 0x3FFFF) / 16 | eight_rows_bytes / 16 << 32 | version << 46;
  asm volatile("tcgen05.cp" GEMM_GROUP ".32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(descriptor) : "memory");
}

// Arrives on the barrier in each block of the mask, once this thread's MMAs and copies so far have ended.
INLINE void commit(Mbarrier done, u16 blocks) {
  if constexpr (cluster_blocks > 1) {
    asm volatile("tcgen05.commit" GEMM_GROUP ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                 ::"r"(done.address), "h"(blocks) : "memory");
  } else {
    asm volatile("tcgen05.commit" GEMM_GROUP ".mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(done.address) : "memory");
  }
}

#define GEMM_EIGHT(use, words) use((words)[0]), use((words)[1]), use((words)[2]), use((words)[3]), \
                               use((words)[4]), use((words)[5]), use((words)[6]), use((words)[7])
#define GEMM_SIXTEEN(use, words) GEMM_EIGHT(use, words), GEMM_EIGHT(use, words + 8)
#define GEMM_VECTOR "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}"

// Sixteen lanes by `groups` groups of 8 columns, laid out over the warp as `slices.cuh` takes them.
template <int groups> INLINE void load_tensor_memory(u32* to, TensorAddress from) {
  if constexpr (groups == 2) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : GEMM_EIGHT("=r", to) : "r"(from) : "memory");
  } else if constexpr (groups == 4) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 " GEMM_VECTOR ", [%16];"
                 : GEMM_SIXTEEN("=r", to) : "r"(from) : "memory");
  } else {
    load_tensor_memory<4>(to, from);
    load_tensor_memory<groups - 4>(to + 16, from + 4 * group_columns);
  }
}

// Each thread of a warp has one lane, and `row_run` of its columns.
INLINE void load_tensor_rows(u32* to, TensorAddress from) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x16.b32 " GEMM_VECTOR ", [%16];"
               : GEMM_SIXTEEN("=r", to) : "r"(from) : "memory");
}

INLINE void store_tensor_rows(TensorAddress to, const u32* from) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x16.b32 [%16], " GEMM_VECTOR ";"
               ::GEMM_SIXTEEN("r", from), "r"(to) : "memory");
}

#undef GEMM_VECTOR
#undef GEMM_SIXTEEN
#undef GEMM_EIGHT

INLINE void wait_for_tensor_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
INLINE void wait_for_tensor_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// These order the tensor cores' work with the threads' own barriers. A commit includes the first.
INLINE void fence_tensor_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
INLINE void fence_tensor_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

}  // namespace ptx

#undef GEMM_GROUP
