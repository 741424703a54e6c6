// Integer and element types. NVRTC has no standard headers.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Elements, named as `gemm.DType` names them. Absent stands for an operand that a product does not have.
struct fp16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
using int8 = signed char;
using fp32 = float;
using fp64 = double;
using int32 = int;
using int64 = i64;
struct Absent {};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool condition, class IfTrue, class IfFalse> struct Choice { using Type = IfTrue; };
template <class IfTrue, class IfFalse> struct Choice<false, IfTrue, IfFalse> { using Type = IfFalse; };
template <bool condition, class IfTrue, class IfFalse> using Either = typename Choice<condition, IfTrue, IfFalse>::Type;

constexpr int vector_bytes = 16;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a < b ? b : a; }

template <int... indices> struct Indices {
  template <class Body> INLINE static void visit(Body& body) { (body.template operator()<indices>(), ...); }
};

template <int first, int end, int... listed> INLINE auto index_range() {
  if constexpr (first < end) {
    return index_range<first + 1, end, listed..., first>();
  } else {
    return Indices<listed...>{};
  }
}

// Calls `body` with each index as a template argument. `#pragma unroll` is only a hint, and a register array
// that is indexed at run time goes to local memory. The calls stand side by side, since a chain of them would be
// optimised again at each link.
template <int first, int end, class Body> INLINE void for_each_index(Body body) {
  decltype(index_range<first, end>())::visit(body);
}

// Two neighbouring elements, aligned so that they move in one access.
template <class Element> struct alignas(2 * sizeof(Element)) Pair {
  Element first, second;
};

// The same in registers: one word of two 16-bit elements, or two words, or four.
template <class Element> struct Packed {
  static constexpr int size = sizeof(Element) / 2;
  u32 words[size];
};

template <int bytes> struct BitsOfSize;
template <> struct BitsOfSize<1> { using Type = u8; };
template <> struct BitsOfSize<2> { using Type = u16; };
template <> struct BitsOfSize<4> { using Type = u32; };
template <> struct BitsOfSize<8> { using Type = u64; };

// An element that is only moved.
template <int bytes> using Bits = typename BitsOfSize<bytes>::Type;

template <class Element> INLINE Pair<Bits<sizeof(Element)>> unpack(Packed<Element> packed) {
  const u32* words = packed.words;
  if constexpr (sizeof(Element) == 2) {
    return {u16(words[0]), u16(words[0] >> 16)};
  } else if constexpr (sizeof(Element) == 4) {
    return {words[0], words[1]};
  } else {
    return {u64(words[1]) << 32 | words[0], u64(words[3]) << 32 | words[2]};
  }
}

// Each vendor supplies this file, on its compiler's include path: `widen`, `narrow`, and what else the epilogue asks of
// the machine. The kit's own headers are plain C++17.
#include "arithmetic.cuh"
