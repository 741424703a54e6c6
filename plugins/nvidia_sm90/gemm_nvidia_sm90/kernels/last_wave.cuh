// Stream-K: the tiles of a last wave that would leave SMs idle are cut into pieces of K. `jobs.py` plans it.
//
// A job is a whole tile or one piece. Pieces are numbered across the tiles first, so clusters that run side by
// side stay at the same K, and still share their operands in L2. An owner takes one full piece. The clusters that
// are left over are helpers, and each takes the tails, or short last pieces, of several tiles.
//
//   cluster   0      1      2      3      4      5
//   K ↓     tile 0 tile 1 tile 2 tile 3  tail 0 tail 1
//             │      │      │      │     tail 2 tail 3
#pragma once
#include "scheduler.cuh"

struct LastWave {
  u32 first_piece, first_tail, jobs;  // where each kind of job begins, and where they end
  u32 helpers;
  Divisor tiles;
  int pieces, piece_steps;  // the last piece takes the steps that are left
  // For `PieceSum`.
  u64 token;
  u64* counts;
  uint4* partials;

  struct Piece {
    int number, tile;  // the tile counts from the wave's first
  };

  INLINE bool is_piece(u32 job) const { return job >= first_piece; }

  INLINE Piece piece(u32 job) const {
    const auto [number, tile] = tiles.divide(job - first_piece);
    return {number, tile};
  }

  INLINE u32 tile(u32 job) const { return is_piece(job) ? first_piece + piece(job).tile : job; }

  // The next job of the cluster that has this one. An owner has no more, and a helper goes on to its next tail.
  INLINE u32 after(u32 job, u32 clusters) const {
    return job < first_piece ? job + clusters : job < first_tail ? jobs : job + helpers;
  }
};
