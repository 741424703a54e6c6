// mma.sync, and the loads that feed it. Whatever the type, a lane holds a 16×8 block of sums as 4 values, a 16-line
// block of A as 4 words, and an 8-line block of B as 2. The blocks are 8 words deep.
#pragma once
#include "ptx/mma_fp64.cuh"
#include "shape.cuh"

using Word = Either<is_same<Sum, fp64>, double, u32>;

namespace ptx {

// The tensor cores would otherwise truncate.
INLINE void round_to_tf32(u32& word) { asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word))); }

#define GEMM_MMA(shape_and_types, sum, word)                                                              \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                               \
               : word(a[0]), word(a[1]), word(a[2]), word(a[3]), word(b[0]), word(b[1]))

INLINE void mma(float (&d)[4], const u32* a, const u32* b) { GEMM_MMA(GEMM_MMA_TEXT, "+f", "r"); }
INLINE void mma(int (&d)[4], const u32* a, const u32* b) { GEMM_MMA(GEMM_MMA_TEXT, "+r", "r"); }

#undef GEMM_MMA

}  // namespace ptx
