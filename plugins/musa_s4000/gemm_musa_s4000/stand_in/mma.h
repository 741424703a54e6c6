// A stand-in for the part of MUSA's WMMA interface that is known to work on an S4000.
#pragma once
#include "musa_builtins.h"
#include "musa_fp16.h"

namespace mtmusa::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;

// Any other shape, type or order does not compile.
template <class Use, int m, int n, int k, class Element, class Order = void> struct fragment;
template <> struct fragment<matrix_a, 32, 32, 16, half, row_major> { int words[2]; };
template <> struct fragment<matrix_b, 32, 32, 16, half, col_major> { int words[2]; };
template <> struct fragment<accumulator, 32, 32, 16, float> { float x[8]; };
using Sums = fragment<accumulator, 32, 32, 16, float>;

__device__ __forceinline__ void fill_fragment(Sums& sums, float value) {
#pragma unroll
  for (float& sum : sums.x) sum = value;
}

// The card takes one thread's address for all 128, and says nothing.
template <class Fragment> __device__ __forceinline__ void load_matrix_sync(Fragment& to, const half* from, int pitch) {
  __shared__ const half* first_threads[stand_in::most_warps];
  const int t = stand_in::lane();
  if (t == 0) first_threads[stand_in::warp()] = from;
  stand_in::sync_warp();
  const bool agrees = first_threads[stand_in::warp()] == from;
  stand_in::sync_warp();
  if (!agrees) {
    __assertfail("the threads of one MMA pass different addresses; a MUSA warp has 128 threads, not 32", __FILE__,
                 __LINE__, "load_matrix_sync", 1);
  }
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    to.words[word] = *reinterpret_cast<const int*>(from + (t / 4 % 16 + 16 * word) * pitch + t % 4 * 2 + t / 64 * 8);
  }
}

template <class A, class B> __device__ __forceinline__ void mma_sync(Sums& d, const A& a, const B& b, const Sums& c) {
  stand_in::multiply<false, true, true>(reinterpret_cast<int*>(d.x), a.words, b.words,
                                        reinterpret_cast<const int*>(c.x));
}

}  // namespace mtmusa::wmma
