// Writing a tile straight from registers. This takes any strides, and has the least latency for a small tile.
#pragma once
#include "ptx/shared.cuh"
#include "shape.cuh"

// A thread's four sums for one group of columns: two in one row, and two in the row 8 below it.
INLINE void write_quad(const Arguments& arguments, const Tile& tile, int row, int column, const Sum* four) {
  const Epilogue epilogue(arguments.epilogue, tile.batch, tile.row + row, tile.column + column);
  epilogue.write(four[0], four[1], 0, 0);
  epilogue.write(four[2], four[3], 8, 0);
}

class DirectOutput {
 public:
  INLINE DirectOutput(const Arguments& arguments, Consumer consumer) : arguments(arguments), consumer(consumer) {}

  INLINE void take(const Sums& sums, const Tile& tile) const {
    for_each_index<0, quads>([&]<int quad>() {
      write_quad(arguments, tile, consumer.row(quad / groups), consumer.column(quad % groups), quad_of(sums, quad));
    });
  }

  // Nothing is ever held back.
  INLINE void write_one_held() const {}
  INLINE void flush() const {}
  INLINE void close() const {}

 private:
  const Arguments& arguments;
  const Consumer consumer;
};
