// Blocks with fp32 scales, which the tensor cores cannot apply. Each step of K is summed into an accumulator of its own.
// The writers promote it: they scale it, and add it to totals in their registers. One more warp brings them the scales.
//
// Each run of the limbs of true fp32 is promoted likewise, with one scale for all.
#pragma once
#include "accumulators.cuh"
#include "scale_lines.cuh"

using RowScales = ScaleLines<tile_m, GEMM_A_BLOCK, 1, 0, warp_threads>;
template <int half>
using ColumnScales = ScaleLines<tile_columns, GEMM_B_BLOCK, GEMM_B_RUN, tile_m + half * tile_columns, warp_threads>;
constexpr bool is_uniform = GEMM_B_RUN == tile_columns;  // whether each half has one scale for all its columns
static_assert(!promoted || (tile_m + tile_n) * sizeof(float) <= scale_stage_bytes);

INLINE SharedAddress scale_stage(int stage) { return shared_base() + scales_offset + stage * scale_stage_bytes; }

// For a whole warp.
class ScaleCopier {
 public:
  INLINE void copy_tile(const Arguments& arguments, const Tile& tile) {
    const RowScales rows(arguments.scales_a, tile.batch, tile.row, arguments.a.lines);
    const ColumnScales<0> columns(arguments.scales_b[0], tile.batch, tile.column, arguments.b[0].lines);
    const ColumnScales<halves - 1> up(arguments.scales_b[halves - 1], tile.batch, tile.column, arguments.b[0].lines);
#pragma unroll 1
    for (int step = tile.range.first; step < tile.range.first + tile.range.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      rows.copy(step, scale_stage(ring.stage));
      columns.copy(step, scale_stage(ring.stage));
      if constexpr (halves == 2) up.copy(step, scale_stage(ring.stage));
      ptx::arrive_when_copied(ring.full());
    }
  }

 private:
  Ring<scale_stages> ring = scale_ring();
};

// For a writer. Each thread has one row.
class Promoter {
 public:
  // Leaves the totals in the last step's accumulator, as if the tensor cores had summed all of K there.
  INLINE void sum_tile(const Tile& tile, Accumulators& accumulators) {
    float totals[tile_n] = {};
#pragma unroll 1
    for (int left = limbs > 1 ? tile.range.steps / limbs * 2 : tile.range.steps;; accumulators.release()) {
      if constexpr (promoted) scales.wait_until_full_bounded();
      accumulators.wait_until_full();
      add_step(totals, accumulators.rows());
      if constexpr (promoted) {
        __syncwarp();
        if (ptx::elect()) scales.empty().arrive();
        scales.advance();
      }
      ptx::wait_for_tensor_loads();
      if (--left == 0) break;
    }
    for_each_index<0, tile_n / row_run>([&]<int run>() {
      ptx::store_tensor_rows(accumulators.rows() + run * row_run, reinterpret_cast<const u32*>(totals + run * row_run));
    });
    ptx::wait_for_tensor_stores();
  }

 private:
  Ring<scale_stages> scales = scale_ring();

  // The two scales are multiplied first, so that the bits are the same with A and B swapped.
  INLINE void add_step(float (&totals)[tile_n], TensorAddress sums) const {
    const SharedAddress stage = scale_stage(scales.stage);
    const float of_row = promoted ? RowScales::read(stage, threadIdx.x) : limb_product_scale;
    for_each_index<0, halves>([&]<int half>() {
      using Columns = ColumnScales<half>;
      const float of_all = of_row * (promoted && is_uniform ? Columns::read(stage, 0) : 1.0f);
      for_each_index<0, tile_columns / row_run>([&]<int run>() {
        constexpr int first = half * tile_columns + run * row_run;
        u32 partial[row_run];
        ptx::load_tensor_rows(partial, sums + first);
        for_each_index<0, row_run / 4>([&]<int four>() {
          const uint4 bits = is_uniform ? uint4{} : Columns::read_four(stage, run * row_run + 4 * four);
          const u32 of_column[] = {bits.x, bits.y, bits.z, bits.w};
          for_each_index<0, 4>([&]<int at>() {
            const float scale = is_uniform ? of_all : of_row * __uint_as_float(of_column[at]);
            float& total = totals[first + 4 * four + at];
            total = fmaf(__uint_as_float(partial[4 * four + at]), scale, total);
          });
        });
      });
    });
  }
};
