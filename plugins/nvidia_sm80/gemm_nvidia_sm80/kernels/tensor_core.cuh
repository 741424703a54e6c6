// A warp's tile on the tensor cores: fp16, bf16, FP8, int8, TF32 and FP64.
#pragma once
#include "block_scales.cuh"
#include "mma.cuh"
#if GEMM_PACKED
#include "packed_fragments.cuh"
#endif

constexpr int slice_k = 8 * sizeof(Word) / PanelA::element_bytes;
static_assert(PanelA::element_bytes == PanelB::element_bytes, "mma.sync takes both panels' words as they lie");

// A warp's lines of one operand, for two slices of K: the one being multiplied, and the next.
//
// Sixteen lines of a slice are four quarters, each 8 lines by half the slice, and a lane holds a word of each. A's
// words go down the lines first. B's go along K first, which makes them two blocks of 8 lines. With two
// panels, the second follows the first, and gives the second half of the lines.
template <class Panel, int lines, bool lines_first, int panels = 1> class MmaFragments {
  static constexpr int element_bytes = Panel::element_bytes;

 public:
  Word words[2][lines / 16][4];

  INLINE explicit MmaFragments(int first_line) {
    const u32 lane = ptx::lane();
    if constexpr (element_bytes == 8) {
      const u32 line = first_line + lane / 4, k = lane % 4;
      place = Panel::k_major ? Panel::at(line, k * element_bytes) : Panel::at(k, line * element_bytes);
    } else {
      const u32 line = first_line + quarter_line(lane / 8), k = quarter_k(lane / 8);
      place = Panel::k_major ? Panel::at(line + lane % 8, k * element_bytes)
                             : Panel::at(k + lane % 8, line * element_bytes);
    }
  }

  template <int slice> INLINE void load(SharedAddress stage) {
    constexpr int panel_blocks = lines / panels / 16;
    for_each_index<0, lines / 16>([&]<int block>() {
      load_block(words[slice % 2][block], stage + block / panel_blocks * Panel::bytes, block % panel_blocks * 16,
                 slice * slice_k);
    });
  }

 private:
  static_assert(Panel::k_major || element_bytes == 2 || element_bytes == 8, "ldmatrix transposes 16-bit elements");
  u32 place;

  static constexpr u32 quarter_line(u32 quarter) { return (lines_first ? quarter % 2 : quarter / 2) * 8; }
  static constexpr u32 quarter_k(u32 quarter) { return (lines_first ? quarter / 2 : quarter % 2) * (slice_k / 2); }

  INLINE SharedAddress at(SharedAddress stage, int line, int k) const {
    return Panel::k_major ? Panel::moved(stage + place, line, k * element_bytes)
                          : Panel::moved(stage + place, k, line * element_bytes);
  }

  INLINE void load_block(u32 (&four)[4], SharedAddress stage, int line, int k) const {
    ptx::load_matrices<!Panel::k_major>(four, at(stage, line, k));
    if constexpr (is_same<typename Panel::Element, fp32> && !GEMM_IN_LIMBS)
      for_each_index<0, 4>([&]<int i>() { ptx::round_to_tf32(four[i]); });
  }

  INLINE void load_block(double (&four)[4], SharedAddress stage, int line, int k) const {
    for_each_index<0, 4>([&]<int i>() {
      four[i] = ptx::load_shared<double>(at(stage, line + quarter_line(i), k + quarter_k(i)));
    });
  }
};

class MmaSums {
 protected:
  static constexpr int blocks_m = warp_m / 16, blocks_n = warp_n / 8;
  Sum sums[blocks_m][blocks_n][4] = {};

 public:
  // Where the sums lie, as `output.cuh` asks.
  static constexpr int lane_rows = 8, lane_row_spacing = 1;
  static constexpr int row_of(int row) { return 8 * row; }
  static constexpr int column_of(int pair) { return 8 * pair; }
  static constexpr int rows = 2 * blocks_m, pairs = blocks_n / halves;
  INLINE static int lane_row() { return ptx::lane() / 4; }
  INLINE static int lane_column() { return ptx::lane() % 4 * 2; }
  template <int row, int pair> INLINE const Sum* two() const { return &sums[row / 2][pair][row % 2 * 2]; }
};

#if GEMM_IN_LIMBS
#include "limb_core.cuh"
#else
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

  INLINE void finish() {
    for_each_index<0, blocks_m * halves>([&]<int at>() { b.finish(sums[at / halves][at % halves * pairs], at % halves); });
  }
#endif

 private:
  MmaFragments<PanelA, warp_m, true> a{warp_row()};
#if GEMM_PACKED
  PackedFragments b;
#else
  MmaFragments<PanelB, warp_n, false, halves> b{warp_column()};
#endif
  // The tensor cores keep only about 14 bits of an FP8 sum. So each step is summed afresh, and then added in fp32.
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
#endif
