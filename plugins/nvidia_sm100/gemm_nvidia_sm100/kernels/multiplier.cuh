// The multiplier: one thread of a pair's leader. It never waits for an MMA. Its commits tell the others when one ends.
#pragma once
#include "atoms.cuh"

// The instruction descriptor of tcgen05.mma, for the whole pair. A block-scaled MMA gives its scales' type in place of
// its sums'.
constexpr u32 sum_format = is_same<Sum, int32> ? 2 : 1;  // s32 or f32
constexpr u32 scale_format = GEMM_NVFP4 ? 0 : 1;         // ue4m3 or ue8m0
constexpr u32 instruction_descriptor = (block_scaled ? scale_format << 23 : sum_format << 4) |
                                       GEMM_A_FORMAT << 7 | GEMM_B_FORMAT << 10 |
                                       !PanelA::k_major << 15 | !PanelB::k_major << 16 |
                                       (tile_n / 8) << 17 | (members * tile_m / 16) << 24;

class Multiplier {
 public:
  INLINE Multiplier(Rank rank, TensorAddress first_accumulator)
      : rank(rank), first_accumulator(first_accumulator), scales(first_accumulator) {}

  INLINE void multiply_tile(const Tile& tile) {
    if constexpr (limbs > 1) {
#pragma unroll 1
      for (int step = 0; step < tile.range.steps; step += limbs) multiply_limbs();
    } else if constexpr (promoted) {
#pragma unroll 1
      for (int step = 0; step < tile.range.steps; ++step) fill_accumulator(tile, 1);
    } else {
      fill_accumulator(tile, tile.range.steps);
    }
  }

  INLINE void close() { accumulators.drain(); }

 private:
  const Rank rank;
  const TensorAddress first_accumulator;
  ScaleSlots scales;
  const PanelDescriptor<PanelA, stage_bytes, stage_bytes> a{shared_base(), 0};
  const PanelDescriptor<PanelB, stage_bytes, stage_bytes> b{shared_base(), 0};
  Ring<stages> ring = stage_ring();
  Ring<accumulator_count> accumulators = accumulator_ring();

  INLINE TensorAddress open_accumulator() const {
    accumulators.wait_until_empty();
    ptx::fence_tensor_after_sync();
    return first_accumulator + accumulators.stage * tile_n;
  }

  INLINE void close_accumulator() {
    ptx::commit(accumulators.full(), rank.pair());
    accumulators.advance();
  }

  // A step of true fp32, as `limbs.cuh` lays it out. Each of its two runs has an accumulator of its own, and the second
  // starts in the stage in which the first ends.
  INLINE void multiply_limbs() {
    ring.wait_until_full_bounded();
    for_each_index<0, 2>([&]<int run>() {
      const Ring<stages> first = ring;
      ring.advance();
      ring.wait_until_full_bounded();
      const int in_stages[] = {first.stage, ring.stage};
      const TensorAddress sums = open_accumulator();
      for_each_limb_mma<run>([&](LimbPlace in_a, LimbPlace in_b, bool accumulate) {
        ptx::mma(sums, a.at(in_stages[in_a.stage], 0, 0, in_a.k_step), b.at(in_stages[in_b.stage], 0, 0, in_b.k_step),
                 instruction_descriptor, accumulate);
      });
      ptx::commit(first.empty(), rank.feeding_pair());
      close_accumulator();
    });
    ptx::commit(ring.empty(), rank.feeding_pair());
    ring.advance();
  }

  INLINE void fill_accumulator(const Tile& tile, int steps) {
    const TensorAddress sums = open_accumulator();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full_bounded();
      if constexpr (block_scaled) scales.fill(ring.stage);
#pragma unroll
      for (int index = 0; index < step_mmas; ++index) {
        const u64 of_a = a.at(ring.stage, 0, 0, index), of_b = b.at(ring.stage, 0, 0, index);
        const bool accumulate = step > 0 || index > 0;
        if constexpr (block_scaled) {
          ptx::mma(sums, of_a, of_b, instruction_descriptor, accumulate, scales.of_mma(index, tile));
        } else {
          ptx::mma(sums, of_a, of_b, instruction_descriptor, accumulate);
        }
      }
      ptx::commit(ring.empty(), rank.feeding_pair());
    }
    close_accumulator();
  }
};
