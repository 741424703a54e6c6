// A warp's tile in true FP32. The lanes form a grid, and each sums an outer product of its own in registers.
#pragma once
#include "shape.cuh"

constexpr int lanes_m = GEMM_LANES_M, lanes_n = warp_threads / lanes_m;

// A lane's lines of one operand, in runs of four. The runs of neighbouring lanes lie side by side.
//
// One access brings a run at one k from an MN-major panel, or one line at `depth` values of k from a K-major one.
template <class Panel, int count, int lanes, int depth> class FmaFragments {
 public:
  static constexpr int line_of(int index) { return index / 4 * 4 * lanes + index % 4; }

  INLINE explicit FmaFragments(int first_line)
      : place(Panel::k_major ? Panel::at(first_line, 0) : Panel::at(0, first_line * element_bytes)) {}

  template <int k> INLINE void load(SharedAddress stage) {
    if constexpr (!Panel::k_major) {
      for_each_index<0, count / 4>([&]<int run>() {
        spread(&values[k % 2][4 * run][0], ptx::load_shared<uint4>(Panel::moved(stage + place, k, line_of(4 * run) * element_bytes)));
      });
    } else if constexpr (k % depth == 0) {
      for_each_index<0, count>([&]<int index>() {
        spread(values[k / depth % 2][index],
               ptx::load_shared<Either<depth == 4, uint4, uint2>>(Panel::moved(stage + place, line_of(index), k * element_bytes)));
      });
    }
  }

  template <int k> INLINE float at(int index) const { return values[k / depth % 2][index][k % depth]; }

 private:
  static_assert(step_k % (2 * depth) == 0 && (Panel::k_major ? depth > 1 : depth == 1));
  const u32 place;
  float values[2][count][depth];  // for the slices being multiplied, and for the next

  INLINE static void spread(float* to, uint2 bits) { to[0] = __uint_as_float(bits.x), to[1] = __uint_as_float(bits.y); }
  INLINE static void spread(float* to, uint4 bits) { spread(to, uint2{bits.x, bits.y}), spread(to + 2, uint2{bits.z, bits.w}); }
};

class Core {
  static constexpr int columns = warp_n / lanes_n;
  using FragmentsA = FmaFragments<PanelA, warp_m / lanes_m, lanes_m, GEMM_A_DEPTH>;
  using FragmentsB = FmaFragments<PanelB, columns, lanes_n, GEMM_B_DEPTH>;

 public:
  static constexpr int slices = step_k;

  // Where the sums lie, as `output.cuh` asks.
  static constexpr int lane_rows = lanes_m, lane_row_spacing = 4;
  static constexpr int row_of(int row) { return FragmentsA::line_of(row); }
  static constexpr int column_of(int pair) { return FragmentsB::line_of(2 * pair); }
  static constexpr int rows = warp_m / lanes_m, pairs = columns / 2;
  // Lanes follow a Z curve. Shared memory serves a half-warp's 16-byte loads at once if they come in equal pairs.
  INLINE static int lane_row() { return z_curve(ptx::lane(), lanes_m); }
  INLINE static int lane_column() { return 4 * z_curve(ptx::lane() % 16 / 2 | ptx::lane() & 16, lanes_n); }
  template <int row, int pair> INLINE const Sum* two() const { return &sums[row][2 * pair]; }

  template <int k> INLINE void load(SharedAddress stage) { a.load<k>(stage), b.load<k>(stage); }

  // Back and forth, so that each instruction shares an operand with the one before.
  template <int k> INLINE void multiply() {
#if GEMM_X & 1
    for_each_index<0, columns>([&]<int column>() {
      for_each_index<0, rows>([&]<int index>() {
        constexpr int row = column % 2 && !(GEMM_X & 2) ? rows - 1 - index : index;
        sums[row][column] = fmaf(a.at<k>(row), b.at<k>(column), sums[row][column]);
      });
    });
#else
    for_each_index<0, rows>([&]<int row>() {
      for_each_index<0, columns>([&]<int index>() {
        constexpr int column = row % 2 && !(GEMM_X & 2) ? columns - 1 - index : index;
        sums[row][column] = fmaf(a.at<k>(row), b.at<k>(column), sums[row][column]);
      });
    });
#endif
  }

 private:
  FragmentsA a{warp_row() + lane_row_spacing * lane_row()};
  FragmentsB b{warp_column() + lane_column()};
  float sums[rows][columns] = {};

  // Bits 0 and 2, and bit 4 along the side that has eight lanes.
  INLINE static int z_curve(int bits, int lanes) { return bits & 1 | bits >> 1 & 2 | (lanes == 8 ? bits >> 2 & 4 : 0); }
};
