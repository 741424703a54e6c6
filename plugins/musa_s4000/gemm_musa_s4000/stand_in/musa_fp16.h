// A stand-in for the part of MUSA's header that the kernel uses.
#pragma once

struct half {
  unsigned short bits;
};

__device__ inline half __ushort_as_half(unsigned short bits) { return {bits}; }
__device__ inline unsigned short __half_as_ushort(half value) { return value.bits; }

__device__ inline float __half2float(half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ inline half __float2half(float value) {
  half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}
