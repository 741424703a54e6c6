// The producer's part in a product with packed weights, which are the kernel's A. A piece is one strip's weights for one
// step, as in `weights.cuh`. In a stage, the tile's pieces follow the slabs of B.
#pragma once
#include "arguments.cuh"

constexpr int pieces_offset = slabs * slab_bytes, tile_pieces = tile_m / strip_rows * strip_pieces;
static_assert(pieces_offset + tile_pieces * piece_pitch <= stage_bytes && cluster_n == 1);

// It stands in for A's `PanelShare`.
class PackedShare {
 public:
  static constexpr int bytes = tile_pieces * piece_bytes / slabs;  // for each slab

  INLINE PackedShare(const PackedInput& input, int, u16, int first_row, const int (&batch)[2])
      : weights(input.half), first_row(first_row) {
    for_each_index<0, halves>([&]<int half>() { matrices[half] = weights[half].matrix(batch); });
  }

  // Only for the first of the tiles that have these rows.
  INLINE void prefetch(int first_slab, int end_slab, int turn) const {
#pragma unroll 1
    for (int slab = first_slab; turn == 0 && slab < end_slab; slab += slabs) {
      for_each_run(slab, [](int, const u8* from, int size) { ptx::prefetch_bytes(from, size); });
    }
  }

  // A step's first slab brings the pieces of all.
  INLINE void load(int slab, SharedAddress to, ptx::Mbarrier full) const {
    if (slab % slabs) return;
    ptx::fence_shared_for_async();  // consumers have read these bytes with ordinary loads
    for_each_run(slab, [&](int offset, const u8* from, int size) {
      ptx::load_bytes(from, size, to + pieces_offset + offset, full);
    });
  }

 private:
  const Weights (&weights)[halves];
  const u8* matrices[halves];
  const int first_row;

  template <class Copy> INLINE void for_each_run(int slab, Copy copy) const {
    for_each_index<0, tile_pieces>([&]<int number>() {
      constexpr Piece piece(number);
      const Weights& own = weights[piece.half];
      own.for_each_run(matrices[piece.half], own.strip_at(first_row + piece.down), slab,
                       [&](int offset, const u8* from, int size) { copy(number * piece_pitch + offset, from, size); });
    });
  }
};
