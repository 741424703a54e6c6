// True fp32 on bf16 tensor cores. Each value, times 2^23, is exactly the sum of three bf16 values: its limbs.
// docs/numerics.md says why six of their nine products give an fp32 product.
//
// The factor makes every limb a normal number, even those of a subnormal value. In return, huge values overflow. A
// sum that meets one, or an infinity or a NaN, ends up not finite, and the kernel works it out again from the originals.
#pragma once
#include "k_ranges.cuh"
#include "strided.cuh"

constexpr int limb_count = 3;
constexpr float limb_scale = 0x1p23f, limb_product_scale = 1 / (limb_scale * limb_scale);

// Rounds two values to bf16, and leaves in them what that loses. The subtractions are exact.
INLINE u32 take_limb(float& first, float& second) {
  const u32 word = narrow<bf16>(first, second).words[0];
  first -= widen(bf16{u16(word)}), second -= widen(bf16{u16(word >> 16)});
  return word;
}

// Tensor cores truncate their sums, so they add only a run of so many terms, which is then added in fp32. In memory,
// a line is one run after another. Each has its values' largest limbs, then the middle ones, and then the smallest.
constexpr int limb_run = 32;

// The limbs of A and of B that are multiplied. The smallest products come first, while the sum has room for their bits.
struct LimbPair {
  int a, b;
};
constexpr int limb_products = 6;
constexpr LimbPair limb_pairs[limb_products] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};

// A kernel that uses TMA loads limbs as any bf16 matrix, 128 bytes of each line to a stage. A step of K is then two runs,
// which fill three stages and share the middle one. Each stage serves twice as many MMAs as a plain product's.
//
//   stage   |     0     |     1     |     2     |
//   limb    |  0  |  1  |  2  |  0  |  1  |  2  |
//   run     |        0        |        1        |
struct LimbPlace {
  int stage, k_step;  // which of the run's two stages, and which 32 bytes of that
};

// Calls `issue` for each MMA of a run, with its places in A and in B, and whether it adds to the one before.
template <int run, class Issue> INLINE void for_each_limb_mma(Issue issue) {
  constexpr int limb_mmas = limb_run / 16, stage_mmas = 4;
  for_each_index<0, limb_products * limb_mmas>([&]<int index>() {
    constexpr LimbPair pair = limb_pairs[index / limb_mmas];
    constexpr int first = run * (limb_count * limb_mmas - stage_mmas) + index % limb_mmas;
    constexpr int a = first + pair.a * limb_mmas, b = first + pair.b * limb_mmas;
    issue(LimbPlace{a / stage_mmas, a % stage_mmas}, LimbPlace{b / stage_mmas, b % stage_mmas}, index > 0);
  });
}

struct Terms {
  int first, end;
};

// The caller's own A and Bᵀ. `limbs.py` fills this in.
struct Originals {
  Strided a, b;
  int k;

  INLINE Terms terms_in(KRange stages) const {
    constexpr int step_k = 2 * limb_run;
    return {stages.first / limb_count * step_k, min((stages.first + stages.steps) / limb_count * step_k, k)};
  }
};

INLINE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7f800000); }
