// The sums of a tile, as the consumers hold them in registers.
#pragma once
#include "shape.cuh"

// A consumer thread's place, and so the place of its sums: sum 4g + 2h + e of strip s is at row(s) + 8h and
// column(g) + e of the tile.
struct Consumer {
  int index, warp;  // the warpgroup within its team, and the warp within that
  int team = 0;

  INLINE static Consumer of(int warp) {
    if constexpr (teams > 1) return {0, warp % warpgroup_warps, warp / warpgroup_warps};
    return consumers > 1 ? Consumer{warp / warpgroup_warps, warp % warpgroup_warps} : Consumer{0, warp};
  }

  INLINE int thread() const { return warp * warp_threads + ptx::lane(); }
  INLINE int first_row(int strip) const { return (index * strips + strip) * mma_rows; }
  INLINE int row(int strip, int lane = ptx::lane()) const {
    return first_row(strip) + warp_rows * warp + lane / row_lanes;
  }
  INLINE int column(int group) const { return group * group_columns + ptx::lane() % row_lanes * 2; }
  INLINE void sync() const { ptx::sync_named(own_barrier + index, warpgroup_threads); }
};

using Strip = Sum[4 * groups];
using Sums = Strip[strips];
constexpr int to_up = (halves - 1) * 4 * half_groups;  // from a gate's sum to its partner, in a strip

// Partial sums travel in quads: the four that a thread holds for one group of columns.
constexpr int quads = strips * groups;

template <class Strips> INLINE auto* quad_of(Strips& sums, int quad) { return &sums[quad / groups][quad % groups * 4]; }

template <class Visit> INLINE void for_each_sum(Sums& sums, Visit visit) {
#pragma unroll
  for (int quad = 0; quad < quads; ++quad) {
    Sum* const four = quad_of(sums, quad);
    visit(four[0]), visit(four[1]), visit(four[2]), visit(four[3]);
  }
}

INLINE void clear(Sums& sums) {
  for_each_sum(sums, [](Sum& sum) { sum = 0; });
}

INLINE u32 as_bits(float sum) { return __float_as_uint(sum); }
INLINE u32 as_bits(int sum) { return sum; }
INLINE uint4 as_bits(const Sum* four) {
  return {as_bits(four[0]), as_bits(four[1]), as_bits(four[2]), as_bits(four[3])};
}

INLINE void add_bits(float& sum, u32 bits) { sum += __uint_as_float(bits); }
INLINE void add_bits(int& sum, u32 bits) { sum += bits; }
INLINE void add_bits(Sum* four, uint4 bits) {
  add_bits(four[0], bits.x), add_bits(four[1], bits.y), add_bits(four[2], bits.z), add_bits(four[3], bits.w);
}
