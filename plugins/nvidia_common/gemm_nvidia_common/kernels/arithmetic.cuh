// Conversions and functions that take NVIDIA's own instructions. `types.cuh` includes this.
#pragma once

INLINE double widen(double value) { return value; }
INLINE float widen(float value) { return value; }
INLINE float widen(int value) { return float(value); }
INLINE float widen(i64 value) { return float(value); }
INLINE float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
INLINE float widen(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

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

// Each of these two is good to about a unit in the last place.
INLINE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}
INLINE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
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

// These emit nothing. They keep the compiler from holding values in registers for later.
INLINE void hide_from_compiler(i64& value) { asm volatile("" : "+l"(value)); }
INLINE void hide_from_compiler(int& value) { asm volatile("" : "+r"(value)); }
INLINE void forget_loads() { asm volatile("" ::: "memory"); }
