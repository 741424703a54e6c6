// The scales of a block-scaled product. One warp copies them into the ring, whatever their strides, and the
// consumers apply them as they add up each slab. `geometry.py` works out the runs.
#pragma once
#include "ptx/copies.cuh"
#include "shape.cuh"

// One operand's scales for one slab. A run of lines never crosses into another block, so it needs one scale.
// If the operand has no blocks, `run_lines` is 0.
template <int tile_lines, int run_lines, int block_lines, int block_slabs, int slab_offset> struct ScalePanel {
  static constexpr bool present = run_lines > 0;
  static constexpr int run = present ? run_lines : tile_lines, runs = present ? tile_lines / run : 0;
  static constexpr int bytes = ceil_div(runs, 4) * sizeof(float4);

  // One lane's share of a tile's scales. In `scales`, a row is a block of lines.
  //
  // A lone warp takes several cycles over each instruction, and must keep pace with the tensor cores. So all
  // that does not depend on the slab is worked out here, and scales that lie side by side go four at a time.
  class Copier {
   public:
    INLINE Copier(const Strided& scales, const int (&batch)[2], int first_line, int lines)
        : matrix(scales.matrix<float>(batch)),
          slab_stride(scales.column_stride),
          in_quads(block_lines == 1 && present && scales.row_stride == 1 &&
                   (u64(matrix) / sizeof(float) | slab_stride | first_line | lines) % 4 == 0) {
      const int width = in_quads ? 4 : 1;
#pragma unroll
      for (int round = 0; round < rounds<1>; ++round) {
        const u32 line = min(first_line + (round * warp_threads + ptx::lane()) * width * run, lines - width);
        offsets[round] = line / block_lines * int(scales.row_stride);
      }
    }

    // A slab beyond K has scales of zero.
    INLINE void copy(u32 slab, bool is_inside, SharedAddress to) const {
      const float* const column = matrix + (is_inside ? slab / block_slabs : 0) * slab_stride;
      if (in_quads) {
        copy_by<4>(column, is_inside, to);
      } else {
        copy_by<1>(column, is_inside, to);
      }
    }

   private:
    template <int width> static constexpr int rounds = ceil_div(runs, warp_threads * width);

    const float* const matrix;
    const i64 slab_stride;
    const bool in_quads;
    int offsets[larger(rounds<1>, 1)];

    template <int width> INLINE void copy_by(const float* column, bool is_inside, SharedAddress to) const {
      constexpr int size = width * sizeof(float);
#pragma unroll
      for (int round = 0; round < rounds<width>; ++round) {
        const int index = round * warp_threads + ptx::lane();
        if ((round + 1) * warp_threads * width > runs && index * width >= runs) break;
        ptx::copy_async<size>(to + slab_offset + index * size, ptx::word_at(column, offsets[round]),
                              is_inside * size);
      }
    }
  };

  INLINE static float read(SharedAddress slab, int line) {
    return present ? __uint_as_float(ptx::load_shared<u32>(address(slab, line))) : 1.0f;
  }

  // For an even line and the next, where each has its own.
  INLINE static float2 read_two(SharedAddress slab, int line) {
    const uint2 bits = ptx::load_shared<uint2>(address(slab, line));
    return {__uint_as_float(bits.x), __uint_as_float(bits.y)};
  }

 private:
  INLINE static SharedAddress address(SharedAddress slab, u32 line) {
    return slab + slab_offset + line / run * sizeof(float);
  }
};

using ScalesA = ScalePanel<tile_m, GEMM_A_SCALES, 0>;
using ScalesB = ScalePanel<tile_n, GEMM_B_SCALES, ScalesA::bytes>;
constexpr bool block_scaled = ScalesA::present || ScalesB::present;

INLINE SharedAddress slab_scales(int stage, int slab) {
  return shared_base() + GEMM_SCALES_OFFSET + (stage * slabs + slab) * (ScalesA::bytes + ScalesB::bytes);
}

// The scale warp's whole work. Each of its lanes arrives on each stage's full barrier.
INLINE void copy_scales(const Arguments& arguments, Ring<stages> ring, Rank rank) {
  ptx::wait_for_previous_grid();
  for_each_job(arguments, [&](u32 job) {
    const Tile tile(arguments, rank, job);
    const Range range(arguments, rank, job);
    const ScalesA::Copier of_a(arguments.scales_a, tile.batch, tile.row, arguments.a.lines);
    const ScalesB::Copier of_b(arguments.scales_b, tile.batch, tile.column, arguments.b.lines);
#pragma unroll 1
    for (int step = range.first; step < range.first + range.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll
      for (int own = 0; own < slabs; ++own) {
        const int slab = step * slabs + own;
        const bool is_inside = slabs == 1 || slab < arguments.slabs_of_k;
        of_a.copy(slab, is_inside, slab_scales(ring.stage, own));
        of_b.copy(slab, is_inside, slab_scales(ring.stage, own));
      }
      ptx::arrive_when_copied(ring.full());
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// The scales that one thread's sums need, for one strip and one slab.
class StripScales {
 public:
  INLINE StripScales(SharedAddress slab, Consumer consumer, int strip) {
    rows[0] = ScalesA::read(slab, consumer.row(strip));
    rows[1] = ScalesA::run % 16 == 0 ? rows[0] : ScalesA::read(slab, consumer.row(strip) + 8);
#pragma unroll
    for (int index = 0; index < groups / run_groups; ++index) {
      if constexpr (ScalesB::run == 1) {
        columns[index] = ScalesB::read_two(slab, consumer.column(index));
      } else {
        columns[index].x = columns[index].y = ScalesB::read(slab, index * ScalesB::run);
      }
    }
  }

  // Without scales these are all 1, and the compiler leaves plain additions.
  INLINE void add(Strip& sums, const Strip& partial) const {
#pragma unroll
    for (int i = 0; i < 4 * groups; ++i) {
      const float2 pair = columns[i / 4 / run_groups];
      sums[i] = fmaf(partial[i], rows[i / 2 % 2] * (i % 2 ? pair.y : pair.x), sums[i]);
    }
  }

 private:
  static_assert(ScalesB::run == 1 || ScalesB::run % group_columns == 0);
  static constexpr int run_groups = ceil_div(ScalesB::run, group_columns);

  float rows[2];
  float2 columns[groups / run_groups];
};
