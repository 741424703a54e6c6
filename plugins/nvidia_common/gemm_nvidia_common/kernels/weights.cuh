// Packed weights on their way to shared memory. `weights.py` gives their order and the macros, and fills in the argument.
//
// A strip is 64 rows, and a slab is 64 elements of K. In every plane, a strip's bytes follow each other along K. So one
// step of one strip, which we call a piece, is a single run of bytes from each plane.
#pragma once
#include "types.cuh"

constexpr int strip_rows = 64;

// One plane's part of a piece. A span is the slabs that share a scale, and 0 slabs stands for all of K.
struct Run {
  int span_slabs, span_bytes;
  int spans, offset;  // in a piece

  constexpr int bytes() const { return spans * span_bytes; }
  constexpr int span_of(int slab) const { return span_slabs ? slab / span_slabs : 0; }
};

constexpr Run code_run{GEMM_CODE_RUN}, scale_run{GEMM_SCALE_RUN}, zero_run{GEMM_ZERO_RUN}, factor_run{GEMM_FACTOR_RUN};
constexpr int piece_bytes = factor_run.offset + factor_run.bytes();
constexpr int piece_pitch = GEMM_PIECE_PITCH;  // in shared memory
static_assert(piece_bytes <= piece_pitch);

// The rows that share a scale. Where those are many, a span holds the scales of four such blocks.
constexpr int block_rows = GEMM_BLOCK_ROWS, span_blocks = 4;

// A gate's up half may start inside a strip. Its rows then come from two pieces.
constexpr bool up_is_shifted = GEMM_UP_IS_SHIFTED;
constexpr int strip_pieces = GEMM_HALVES + up_is_shifted;

// A packed matrix, or one half of a gate's.
struct Weights {
  const u8* data;
  i64 batch_bytes[2];
  i64 scales, zero_points, factors;  // where these planes start
  int first_row, last_strip;
  int row_slabs;

  INLINE const u8* matrix(const int (&batch)[2]) const {
    return data + batch[0] * batch_bytes[0] + batch[1] * batch_bytes[1];
  }

  // Beyond the matrix, any strip will do: it only reaches sums beyond D.
  INLINE int strip_at(int row) const { return min((u32(first_row) + row) / strip_rows, u32(last_strip)); }

  // Calls `copy(offset, from, bytes)` for each run of the piece that starts at a slab.
  template <class Copy> INLINE void for_each_run(const u8* matrix, int strip, int slab, Copy copy) const {
    const auto visit = [&](Run run, i64 plane, int line) {
      const i64 span = i64(line) * (run.span_slabs ? u32(row_slabs) / run.span_slabs : 1) + run.span_of(slab);
      if (run.bytes()) copy(run.offset, matrix + plane + span * run.span_bytes, run.bytes());
    };
    visit(code_run, 0, strip);
    visit(scale_run, scales, block_rows > 1 ? u32(strip) / (span_blocks * block_rows / strip_rows) : strip);
    visit(zero_run, zero_points, strip);
    visit(factor_run, factors, 0);
  }
};

struct PackedInput {
  Weights half[GEMM_HALVES];

  INLINE void prefetch_maps() const {}  // it needs none
};

// A piece of a tile, by its number: its half, and a row of that half that lies in it. Each strip has a piece of the
// gate's half, then one of the up half, and then, if that is shifted, one of the up half's next strip.
struct Piece {
  int half, down;

  constexpr explicit Piece(u32 number)
      : half(number % strip_pieces > 0), down((number / strip_pieces + (number % strip_pieces == 2)) * strip_rows) {}

  // Where the first one lies that holds these rows of a half.
  static constexpr u32 offset_of(u32 down, int half) { return (down / strip_rows * strip_pieces + half) * piece_pitch; }
};
