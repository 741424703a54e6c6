// How a consumer's part of a tile is cut into slices, and the buffers that they pass through.
#pragma once
#include "jobs.cuh"
#include "sums.cuh"

// A place is 64 rows by 128 bytes of D, and a slice is what one output of the epilogue has there.
constexpr int strip_places = ceil_div(half_groups, slice_groups), places = strips * strip_places;
constexpr int slices = places * outputs;
constexpr int staging_buffers = GEMM_STAGING_BUFFERS;  // for each consumer

template <int place> struct SliceAt : Slice<smaller(slice_groups, half_groups - place % strip_places * slice_groups)> {
  static constexpr int strip = place / strip_places;
  static constexpr int first_group = place % strip_places * slice_groups;

  INLINE static BoxOrigin origin(const Tile& tile, Consumer consumer) {
    return tile.origin(consumer.first_row(strip), first_group * group_columns);
  }
};

INLINE int first_buffer(Consumer consumer) { return consumer.index * staging_buffers; }
INLINE SharedAddress staging_buffer(int number) { return shared_base() + staging_offset + number * slice_bytes; }
