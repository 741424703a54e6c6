// Integer and element types. NVRTC has no standard headers.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// An offset in the shared window, as PTX takes it.
using SharedAddress = u32;

// Elements, named as `gemm.DType` names them. Absent stands for an operand that a product does not have.
struct fp16 { u16 bits; };
struct bf16 { u16 bits; };
using fp32 = float;
using fp64 = double;
using int32 = int;
struct Absent {};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <bool condition, class IfTrue, class IfFalse> struct Choice { using Type = IfTrue; };
template <class IfTrue, class IfFalse> struct Choice<false, IfTrue, IfFalse> { using Type = IfFalse; };
template <bool condition, class IfTrue, class IfFalse> using Either = typename Choice<condition, IfTrue, IfFalse>::Type;

constexpr int warp_threads = 32;
constexpr int warpgroup_warps = 4;
constexpr int warpgroup_threads = warpgroup_warps * warp_threads;
constexpr int vector_bytes = 16;

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }
constexpr int larger(int a, int b) { return a < b ? b : a; }

// Calls `body` with each index as a template argument. `#pragma unroll` is only a hint, and a register array
// that is indexed at run time goes to local memory.
template <int first, int end, class Body> INLINE void for_each_index(Body body) {
  if constexpr (first < end) {
    body.template operator()<first>();
    for_each_index<first + 1, end>(body);
  }
}

INLINE double widen(double value) { return value; }
INLINE float widen(float value) { return value; }
INLINE float widen(int value) { return float(value); }
INLINE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE float widen(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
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

// Rounds to nearest even.
template <class Element> INLINE Packed<Element> narrow(float first, float second) {
  Packed<Element> packed;
  if constexpr (is_same<Element, fp16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed.words[0]) : "f"(second), "f"(first));
  } else if constexpr (is_same<Element, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed.words[0]) : "f"(second), "f"(first));
  } else {
    static_assert(is_same<Element, fp32>);
    packed = {__float_as_uint(first), __float_as_uint(second)};
  }
  return packed;
}

// Rounds towards zero, and sets the last bit if anything was lost. Rounding that to 16 bits is rounding once.
INLINE float round_to_odd(double value) {
  const float cut = __double2float_rz(value);
  return __uint_as_float(__float_as_uint(cut) | (cut != value));
}

template <class Element> INLINE Packed<Element> narrow(double first, double second) {
  if constexpr (is_same<Element, fp64>) {
    return {u32(__double2loint(first)), u32(__double2hiint(first)), u32(__double2loint(second)),
            u32(__double2hiint(second))};
  } else if constexpr (is_same<Element, fp32>) {
    return narrow<fp32>(float(first), float(second));
  } else {
    return narrow<Element>(round_to_odd(first), round_to_odd(second));
  }
}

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

// The 16 bytes that start `offset` bytes (0 to 15) into the 32 bytes of `low` and `high`.
INLINE uint4 shifted_vector(uint4 low, uint4 high, int offset) {
  // Selects in two rounds: an array indexed at run time would go to local memory.
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
  const int bits = offset % 4 * 8;
  return {__funnelshift_r(words[0], words[1], bits), __funnelshift_r(words[1], words[2], bits),
          __funnelshift_r(words[2], words[3], bits), __funnelshift_r(words[3], words[4], bits)};
}
