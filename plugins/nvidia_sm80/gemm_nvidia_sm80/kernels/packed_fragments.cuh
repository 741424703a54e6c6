// This stands in for B's `MmaFragments` when the weights are packed. A step's first slice reads the whole step's codes,
// and each slice converts its own.
#pragma once
#include "fragments.cuh"
#include "shape.cuh"

class PackedFragments {
  static constexpr int blocks = warp_n / 16, half_blocks = blocks / halves;

 public:
  u32 words[2][blocks][4];

  INLINE explicit PackedFragments(const Arguments& arguments)
      : tile_column(block_rows > 1 ? Tile(arguments).column : 0), up_row(arguments.b.half[halves - 1].first_row) {}

  template <int slice> INLINE void load(SharedAddress stage) {
    for_each_index<0, blocks>([&]<int block>() {
      if constexpr (slice == 0) read(rows[block], stage, block / half_blocks, warp_column() + block % half_blocks * 16);
      // Not in the first slice, which is also loaded after the last step, from a stage that holds nothing.
      if constexpr (slice == 1 && block < halves) factors[block].read(stage + PanelA::bytes + Piece::offset_of(0, block));
      Fragment converted[1];
      rows[block].template convert_blindly<slice>(converted);
      // B's words go along K first.
      u32(&to)[4] = words[slice % 2][block];
      to[0] = converted[0][0], to[1] = converted[0][2], to[2] = converted[0][1], to[3] = converted[0][3];
    });
  }

  // For the sums of one half, in 16 rows.
  INLINE void finish(Sum* sums, int half) const { factors[half].apply<warp_columns / 2>(sums); }

 private:
  const int tile_column, up_row;
  PackedRows<1> rows[blocks];
  Factors factors[halves];

  INLINE void read(PackedRows<1>& into, SharedAddress stage, int half, u32 column) const {
    const int strip_row = half * up_row + tile_column + column / strip_rows * strip_rows;
    const RowPlaces places(strip_row, column % strip_rows / 16, half && up_is_shifted);
    into.read(stage + PanelA::bytes + Piece::offset_of(column, half), places, 0);
  }
};
