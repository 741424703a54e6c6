// A warp that copies one operand's block scales into the ring, whatever their strides.
//
// It wakes just as the consumers start to add, and each instruction that it issues delays one of their warps,
// and so the tensor cores. So each operand has a warp, on a different scheduler, and whatever does not depend
// on the slab is settled before the loop.
#pragma once
#include "block_scales.cuh"
#include "jobs.cuh"
#include "ptx/copies.cuh"

constexpr int scale_warps = ScalesA::present + halves * ScalesB::present;  // each half of a gate's B has one

template <class Scales> class ScaleWarp {
 public:
  // In `scales`, a row is a block of the operand's `lines`.
  INLINE ScaleWarp(const Arguments& arguments, const Strided& scales, int lines, Ring<stages> ring)
      : arguments(arguments), scales(scales), lines(lines), ring(ring) {}

  // `side` is where a tile starts among those lines.
  INLINE void run(Rank rank, int Tile::*side) {
    ptx::wait_for_previous_grid();
    for_each_job(arguments, [&](u32 job) {
      const Tile tile(arguments, rank, job);
      const Range range(arguments, rank, job);
      const float* const matrix = scales.matrix<float>(tile.batch);
      const bool is_aligned = (u64(matrix) / sizeof(float) | scales.column_stride | tile.*side | lines) % 4 == 0;
      if (Scales::block_lines == 1 && scales.row_stride == 1 && is_aligned) {
        copy_tile<4>(matrix, tile.*side, range);
      } else {
        copy_tile<1>(matrix, tile.*side, range);
      }
    });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  const Arguments& arguments;
  const Strided& scales;
  const int lines;
  Ring<stages> ring;

  // Each lane takes `width` neighbouring scales at a time, and arrives on each stage's full barrier.
  template <int width> INLINE void copy_tile(const float* matrix, int first_line, Range range) {
    constexpr int size = width * sizeof(float), turn_scales = warp_threads * width;
    constexpr int turns = ceil_div(Scales::runs, turn_scales);
    const int lane_start = ptx::lane() * width;
    int offsets[larger(turns, 1)];
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const u32 line = min(first_line + (turn * turn_scales + lane_start) * Scales::run, lines - width);
      offsets[turn] = line / Scales::block_lines * int(scales.row_stride);
    }

    u32 slab = range.first * slabs;
    const float* column = matrix + slab / Scales::block_slabs * scales.column_stride;
#pragma unroll 1
    for (int left = ptx::uniform(range.steps); left > 0; --left, ring.advance()) {
      ring.empty().wait(ring.lap_parity ^ 1);  // with no time limit, which saves instructions: the producer has one
#pragma unroll
      for (int own = 0; own < slabs; ++own) {
        const bool is_inside = own == 0 || slab < arguments.slabs_of_k;  // beyond K, scales are zero
#pragma unroll
        for (int turn = 0; turn < turns; ++turn) {
          const int index = turn * turn_scales + lane_start;
          if ((turn + 1) * turn_scales > Scales::runs && index >= Scales::runs) break;
          ptx::copy_async<size>(Scales::address(slab_scales(ring.stage, own), index),
                                ptx::word_at(is_inside ? column : matrix, offsets[turn]), is_inside * size);
        }
        if (++slab % Scales::block_slabs == 0) column += scales.column_stride;
      }
      ptx::arrive_when_copied(ring.full());
    }
  }
};

// The whole work of the warp that is `index` after the producer's.
INLINE void copy_scales(const Arguments& arguments, Ring<stages> ring, Rank rank, int index) {
  if (ScalesA::present && index == 1) {
    ScaleWarp<ScalesA>(arguments, arguments.scales_a, arguments.epilogue.m, ring).run(rank, &Tile::row);
  } else if (ScalesB::present && index == ScalesA::present + 1) {
    ScaleWarp<ScalesB>(arguments, arguments.scales_b[0], arguments.b[0].lines, ring).run(rank, &Tile::column);
  } else if (ScalesB::present && halves == 2 && index == scale_warps) {
    ScaleWarp<ScalesUp>(arguments, arguments.scales_b[halves - 1], arguments.b[0].lines, ring).run(rank, &Tile::column);
  }
}
