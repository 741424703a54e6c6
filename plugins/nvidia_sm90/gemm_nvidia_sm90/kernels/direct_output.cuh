// Writing a tile straight from registers. This takes any strides, and has the least latency for a small tile.
#pragma once
#include "jobs.cuh"
#include "ptx/shared.cuh"
#include "sums.cuh"

// A thread's four sums for one group of columns: two in one row, and two in the row 8 below it.
INLINE void write_quad(const Arguments& arguments, const Tile& tile, int row, int column, const Sum* four) {
  const Epilogue epilogue = tile.epilogue(arguments, row, column);
  const auto element = [&](int index) { return sums_of(four[index], four[index + to_up]); };
  epilogue.write(element(0), element(1), 0, 0);
  epilogue.write(element(2), element(3), 8, 0);
}

// The consumer warps of the grid share them out.
INLINE void clear_unused_tokens(const Arguments& arguments, Consumer consumer) {
  constexpr int warps = consumers * warpgroup_warps;
  const u32 warp = blockIdx.x * warps + consumer.index * warpgroup_warps + consumer.warp;
  ptx::wait_for_previous_grid();
  arguments.experts.clear_unused_tokens(arguments.epilogue, warp, gridDim.x * warps);
}

class DirectOutput {
 public:
  INLINE DirectOutput(const Arguments& arguments, Consumer consumer) : arguments(arguments), consumer(consumer) {}

  INLINE void take(const auto& sums, const Tile& tile) const {
    for_each_index<0, quads>([&]<int quad>() {
      if constexpr (quad % groups < half_groups) {
        write_quad(arguments, tile, consumer.row(quad / groups), consumer.column(quad % groups), quad_of(sums, quad));
      }
    });
  }

  // Nothing is staged, or held back.
  INLINE void make_room(Ring<stages>) const {}
  INLINE void write_one_held() const {}
  INLINE void flush() const {}
  INLINE void close() const {}

 private:
  const Arguments& arguments;
  const Consumer consumer;
};
