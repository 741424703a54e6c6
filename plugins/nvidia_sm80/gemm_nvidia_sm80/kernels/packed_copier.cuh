// Filling the ring with packed weights, which are the kernel's B. Their pieces follow a stage's panel of A.
// `weights.cuh` says what strips, slabs and pieces are.
#pragma once
#include "ptx/copies.cuh"
#include "shape.cuh"

// Each piece has one warp, or a few. A step is one slab, and K is padded, so no step is ragged.
class PackedCopier {
 public:
  static constexpr int copies = ceil_div(tile_pieces, warps);

  INLINE PackedCopier(const Arguments& arguments, const Tile& tile, KRange range) : input(arguments.b), slab(range.first) {
    for_each_index<0, copies>([&]<int copy>() {
      const Piece piece(number(copy));
      matrices[copy] = input.half[piece.half].matrix(tile.batch);
      strips[copy] = input.half[piece.half].strip_at(tile.column + piece.down);
    });
  }

  INLINE void copy_ragged(SharedAddress stage, int ahead, int) const {
    for_each_index<0, copies>([&]<int copy>() { copy_piece(stage, copy, slab + ahead); });
  }

  INLINE void copy_whole(SharedAddress stage, int copy) const {
    if (!is_stopped) copy_piece(stage, copy, slab);
  }

  INLINE void advance() { ++slab; }
  INLINE void stop() { is_stopped = true; }

 private:
  static constexpr int piece_threads = larger(1, warps / tile_pieces) * warp_threads;

  const PackedInput& input;
  const u8* matrices[copies];
  int strips[copies], slab;
  bool is_stopped = false;

  INLINE static u32 number(int copy) { return (copy * threads + threadIdx.x) / piece_threads; }

  // Both halves have their planes at the same offsets.
  INLINE void copy_piece(SharedAddress stage, int copy, int at) const {
    if (copies * threads > tile_pieces * piece_threads && number(copy) >= tile_pieces) return;
    const int own = threadIdx.x % piece_threads * vector_bytes;
    const SharedAddress to = stage + PanelA::bytes + number(copy) * piece_pitch + own;
    input.half[0].for_each_run(matrices[copy] + own, strips[copy], at, [&](int offset, const u8* from, int size) {
#pragma unroll
      for (int first = 0; first < size; first += piece_threads * vector_bytes) {
        const bool is_inside = first + piece_threads * vector_bytes <= size || first + own < size;
        if (is_inside) ptx::copy_async<vector_bytes>(to + offset + first, from + first);
      }
    });
  }
};
