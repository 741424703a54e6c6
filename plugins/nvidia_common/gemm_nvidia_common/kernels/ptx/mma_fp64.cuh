// mma.sync in fp64. A lane holds a 16×8 block of sums as 4 values, a 16×8 block of A as 4, and an 8×8 block of B as 2.
#pragma once
#include "types.cuh"

namespace ptx {

INLINE void mma(double (&d)[4], const double* a, const double* b) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
#else
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(d[word % 2 * 2]), "+d"(d[word % 2 * 2 + 1]) : "d"(a[word]), "d"(b[word / 2]));
  }
#endif
}

}  // namespace ptx
