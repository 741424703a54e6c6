// What a warp holds in registers for mma.sync: its fragments of A and B, and its sums.
#pragma once
#include "mma.cuh"

constexpr int slice_k = 8 * sizeof(Word) / PanelA::element_bytes;
static_assert(PanelA::element_bytes == PanelB::element_bytes, "mma.sync takes both panels' words as they lie");

// A warp's lines of one operand, for two slices of K: the one being multiplied, and the next.
//
// Sixteen lines of a slice are four quarters, each 8 lines by half the slice, and a lane holds a word of each. A's
// words go down the lines first. B's go along K first, which makes them two blocks of 8 lines. A gate's B has two
// panels, one after the other, and each gives half of the lines.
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

// A grid of blocks, each of 16 rows by 8 columns.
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
