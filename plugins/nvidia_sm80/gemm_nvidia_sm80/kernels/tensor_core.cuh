// A warp's tile on the tensor cores: fp16, bf16, FP8, int8, TF32 and FP64.
#pragma once
#include "block_scales.cuh"
#include "mma_fragments.cuh"
#if GEMM_PACKED
#include "packed_fragments.cuh"
#endif

class Core : public MmaSums {
 public:
  static constexpr int slices = step_k / slice_k, copying_slices = slices - 1;
  static_assert(slices % 2 == 0);

  // The scales go with the last slice, since the stage may be refilled while that is multiplied.
  template <int slice> INLINE void load(SharedAddress stage) {
    a.load<slice>(stage), b.load<slice>(stage);
    if constexpr (block_scaled && slice == slices - 1) scales.load(stage, lane_row(), lane_column());
  }

  // Back and forth, so that each instruction shares an operand with the one before.
  template <int slice> INLINE void multiply() {
    for_each_index<0, blocks_m * blocks_n>([&]<int index>() {
      constexpr int n = index / blocks_m, m = n % 2 ? blocks_m - 1 - index % blocks_m : index % blocks_m;
      Sum(&into)[4] = GEMM_PROMOTED ? partial[m][n] : sums[m][n];
      if constexpr (GEMM_PROMOTED && slice == 0) into[0] = into[1] = into[2] = into[3] = 0;
      ptx::mma(into, a.words[slice % 2][m], &b.words[slice % 2][n / 2][n % 2 * 2]);
      if constexpr (GEMM_PROMOTED && slice == slices - 1) for_each_index<0, 4>([&]<int i>() { promote<m, n, i>(); });
    });
  }

#if GEMM_PACKED
  INLINE explicit Core(const Arguments& arguments) : b(arguments) {}

  INLINE void finish(const Arguments&) {
    for_each_index<0, blocks_m * halves>([&]<int at>() { b.finish(sums[at / halves][at % halves * pairs], at % halves); });
  }
#else
  INLINE explicit Core(const Arguments&) {}
  INLINE void finish(const Arguments&) {}
#endif

 private:
  MmaFragments<PanelA, warp_m, true> a{warp_row()};
#if GEMM_PACKED
  PackedFragments b;
#else
  MmaFragments<PanelB, warp_n, false, halves> b{warp_column()};
#endif
  // The tensor cores keep only about 14 bits of an FP8 sum. So each step is summed afresh, and then promoted:
  // added to the sums in fp32.
  Sum partial[blocks_m][blocks_n][4];
  LaneScales scales;

  template <int m, int n, int i> INLINE void promote() {
    Sum& sum = sums[m][n][i];
    if constexpr (block_scaled) {
      sum = fmaf(partial[m][n][i], scales.of<2 * m + i / 2, 2 * n + i % 2>(), sum);
    } else {
      sum += partial[m][n][i];
    }
  }
};
