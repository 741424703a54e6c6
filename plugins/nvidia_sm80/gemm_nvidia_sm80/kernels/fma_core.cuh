// A warp's tile in true FP32. The lanes form a grid, and each sums an outer product of its own in registers.
#pragma once
#include "shape.cuh"

constexpr int lanes_m = GEMM_LANES_M, lanes_n = warp_threads / lanes_m;

// A lane's lines of one operand, for two values of k: the one being multiplied, and the next. They come in runs of
// four, and the runs of neighbouring lanes lie side by side. A gate's B has two panels, one after the other, and
// each gives half of the lines.
template <class Panel, int count, int lanes, int panels = 1> class FmaFragments {
 public:
  float values[2][count];

  static constexpr int line_of(int index) { return index / 4 * 4 * lanes + index % 4; }

  INLINE explicit FmaFragments(int first_line) : first_line(first_line) {}

  template <int k> INLINE void load(SharedAddress stage) {
    for_each_index<0, count / 4>([&]<int run>() {
      constexpr int panel = 4 * run / (count / panels), index = 4 * run % (count / panels);
      const uint4 bits =
          ptx::load_shared<uint4>(stage + panel * Panel::bytes + Panel::element(first_line + line_of(index), k));
      float* const four = &values[k % 2][4 * run];
      four[0] = __uint_as_float(bits.x), four[1] = __uint_as_float(bits.y);
      four[2] = __uint_as_float(bits.z), four[3] = __uint_as_float(bits.w);
    });
  }

 private:
  const int first_line;
};

class Core {
  static constexpr int columns = warp_n / lanes_n;
  using FragmentsA = FmaFragments<PanelA, warp_m / lanes_m, lanes_m>;
  using FragmentsB = FmaFragments<PanelB, columns, lanes_n, halves>;

 public:
  // The copies go all at once: ptxas spends three instructions on each run of them.
  static constexpr int slices = step_k, copying_slices = 1;

  // Where the sums lie, as `output.cuh` asks.
  static constexpr int lane_rows = lanes_m, lane_row_spacing = 4;
  static constexpr int row_of(int row) { return FragmentsA::line_of(row); }
  static constexpr int column_of(int pair) { return FragmentsB::line_of(2 * pair); }
  static constexpr int rows = warp_m / lanes_m, pairs = columns / 2 / halves;
  // Lanes follow a Z curve. Shared memory serves a half-warp's 16-byte loads at once if they come in equal pairs.
  INLINE static int lane_row() { return z_curve(ptx::lane(), lanes_m); }
  INLINE static int lane_column() { return 4 * z_curve(ptx::lane() % 16 / 2 | ptx::lane() & 16, lanes_n); }
  template <int row, int pair> INLINE const Sum* two() const { return &sums[row][2 * pair]; }

  INLINE explicit Core(const Arguments&) {}
  INLINE void finish(const Arguments&) {}

  template <int k> INLINE void load(SharedAddress stage) { a.load<k>(stage), b.load<k>(stage); }

  // Back and forth along the shorter side, so that each instruction shares an operand with the one before. In this
  // order ptxas puts the fewest operands in one register bank.
  template <int k> INLINE void multiply() {
    constexpr bool by_columns = columns >= rows;
    constexpr int length = by_columns ? rows : columns;
#pragma unroll
    for (int across = 0; across < rows * columns / length; ++across) {
#pragma unroll
      for (int index = 0; index < length; ++index) {
        const int along = across % 2 ? length - 1 - index : index;
        const int row = by_columns ? along : across, column = by_columns ? across : along;
        sums[row][column] = fmaf(a.values[k % 2][row], b.values[k % 2][column], sums[row][column]);
      }
    }
  }

 private:
  FragmentsA a{warp_row() + lane_row_spacing * lane_row()};
  FragmentsB b{warp_column() + lane_column()};
  float sums[rows][columns] = {};

  // Bits 0 and 2, and bit 4 along the side that has eight lanes.
  INLINE static int z_curve(int bits, int lanes) { return bits & 1 | bits >> 1 & 2 | (lanes == 8 ? bits >> 2 & 4 : 0); }
};
