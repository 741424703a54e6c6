// A stand-in for mcc's builtins, with the S4000's semantics: 128 threads to a warp, and its layouts of fragments.
//
// With t a thread's place in its warp, v the index of a value, and r a row of A or a column of B:
//
//   sums                  row = t / 8 % 4 + t / 64 * 4 + v / 2 * 8     column = t % 8 + t / 32 % 2 * 8 + v % 2 * 16
//   a K-major operand     r = t / 4 % 16 + v / 2 * 16                  k = t % 4 * 2 + t / 64 * 8 + v % 2
//   an MN-major one       r = t % 8 * 2 + v % 2 + v / 2 * 16           k = t / 8
//
// Four NVIDIA warps play one. They exchange their operands through shared memory, and each multiplies its own sums.
#pragma once

#define address_space(number)

namespace stand_in {

constexpr int warp_threads = 128, most_warps = 8;

__device__ __forceinline__ int lane() { return threadIdx.x % warp_threads; }
__device__ __forceinline__ int warp() { return threadIdx.x / warp_threads; }

// If some of the 128 stay away, this deadlocks.
__device__ __forceinline__ void sync_warp() {
  asm volatile("barrier.sync %0, %1;" ::"r"(1 + warp()), "n"(warp_threads) : "memory");
}

// An operand as eight 8×8 matrices, for ldmatrix. A 16-byte row of one is a line if it is K-major, and otherwise a k.
struct alignas(128) Operand {
  short elements[4][2][8][8];  // the group of 8 lines, the half of K, the row, and the place in it
};

__device__ __forceinline__ Operand* exchange() {
  __shared__ Operand operands[most_warps][2];
  return operands[warp()];
}

// A word is two values of k in one line, or the same k in `line` and in `next_line`.
template <bool k_major> __device__ __forceinline__ void put(Operand& to, int line, int next_line, int word) {
  const int t = lane();
  if constexpr (k_major) {
    reinterpret_cast<int*>(to.elements[line / 8][t / 64][line % 8])[t % 4] = word;
  } else {
    to.elements[line / 8][t / 64][t / 8 % 8][line % 8] = word;
    to.elements[next_line / 8][t / 64][t / 8 % 8][next_line % 8] = word >> 16;
  }
}

template <bool k_major> __device__ __forceinline__ void get(unsigned (&words)[4], const short* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (k_major) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  }
}

#define GEMM_STAND_IN_MMA(type)                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}," \
      " {%10, %10, %10, %10};"                                                                                   \
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(0.0f))

template <bool is_bf16> __device__ __forceinline__ void product(float* d, const unsigned* a, const unsigned* b) {
  if constexpr (is_bf16) {
    GEMM_STAND_IN_MMA("bf16");
  } else {
    GEMM_STAND_IN_MMA("f16");
  }
}

// An NVIDIA warp's sums are 16 rows by 16 columns, which it works out transposed. With the rows in the order below,
// its lane 4g + q holds the very eight sums that lane 8q + g wants.
template <bool is_bf16, bool a_k_major, bool b_k_major>
__device__ __forceinline__ void multiply(int* d, const int* a, const int* b, const int* c) {
  const int t = lane(), l = t % 32;
  Operand* const operands = exchange();
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    const auto line = [&](bool k_major) { return (k_major ? t / 4 % 16 : t % 8 * 2) + 16 * word; };
    // Row 8i + 4h + q goes to 16h + 8(i / 2) + 2q + i % 2.
    const auto place = [](int row) { return row / 4 % 2 * 16 + row / 16 * 8 + row % 4 * 2 + row / 8 % 2; };
    put<a_k_major>(operands[0], place(line(a_k_major)), place(line(a_k_major) + 1), a[word]);
    put<b_k_major>(operands[1], line(b_k_major), line(b_k_major) + 1, b[word]);
  }
  sync_warp();
  unsigned rows[4], columns[4];
  get<a_k_major>(rows, operands[0].elements[t / 64 * 2 + l / 16][l / 8 % 2][l % 8]);
  get<b_k_major>(columns, operands[1].elements[t / 32 % 2 + l / 8 % 2 * 2][l / 16][l % 8]);
  sync_warp();

  float own[2][4];
  product<is_bf16>(own[0], columns, rows);
  product<is_bf16>(own[1], columns, rows + 2);
#pragma unroll
  for (int v = 0; v < 8; ++v) {
    const float sum = __shfl_sync(~0u, own[v / 4][v % 2 * 2 + v / 2 % 2], l % 8 * 4 + l / 8);
    d[v] = __float_as_int(__int_as_float(c[v]) + sum);
  }
}

}  // namespace stand_in

// Of the last argument, bit 1 says that A is M-major, and bit 0 that B is K-major.
#define __musa_fmma_m32n32k16_mma(d, a, b, c, _0, _1, _2, _3, _4, orders) \
  stand_in::multiply<false, ((orders) & 2) == 0, ((orders) & 1) == 1>(d, a, b, c)
#define __musa_bfmma_m32n32k16_mma(d, a, b, c, _0, _1, _2, _3, _4, orders) \
  stand_in::multiply<true, ((orders) & 2) == 0, ((orders) & 1) == 1>(d, a, b, c)

#define __musa_memcpy_g2s(to, from, bytes, prefetch)                                          \
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))), \
               "l"(from), "n"(bytes) : "memory")

__device__ __forceinline__ void __musa_memcpy_g2s_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
