// The producer: one warp that keeps the ring full.
#pragma once
#include "jobs.cuh"
#include "saved_slices.cuh"

#if GEMM_PACKED
#include "packed_share.cuh"
using ShareA = PackedShare;
#else
using ShareA = PanelShare<PanelA>;
#endif

class Producer {
 public:
  INLINE Producer(const Arguments& arguments, Rank rank, u32 job)
      : Producer(arguments, rank, Tile(arguments, rank, job), Range(arguments, rank, job)) {}

  // Draws the start of the tile into L2, while the kernel ahead of this one is still finishing.
  INLINE void prefetch(int steps) const {
    const int first = range.first * slabs, end = first + min(steps, range.steps) * slabs;
    a.prefetch(first, end, tile.column / (tile_columns * cluster_n));
    b.prefetch(first, end, tile.row / (tile_m * cluster_m));
  }

  // For the whole warp. In one thread's loop, ptxas keeps nothing in the uniform registers that TMA reads, and a
  // step takes longer than a small tile's wgmmas.
  INLINE void load_tile(Ring<stages>& ring) const {
    int step = range.first;
#pragma unroll 1
    do {
      ring.wait_until_empty();
      // This wait comes as late as it can, so that the set-up and the fetching of this code overlap the kernel ahead.
      if (step == range.first) ptx::wait_for_previous_grid();
      if (ptx::elect()) {
        ring.full().arrive_expecting(slabs * ((gather_warps ? 0 : a.bytes) + b.bytes));
#pragma unroll
        for (int slab = 0; slab < slabs; ++slab) {
          // Not by `stage_address`, because `produce` has put the barriers' address in a uniform register.
          const SharedAddress to = ring.barriers - barriers_offset + ring.stage * stage_bytes + slab * slab_bytes;
          if constexpr (gather_warps == 0) load_slab<PanelA::slab_k>(a, tokens, step * slabs + slab, to, ring.full());
          load_slab<PanelA::slab_k>(b, tokens, step * slabs + slab, to, ring.full());
        }
        if constexpr (loads_saved) SavedSlices::prefetch(arguments, tile, range.first + range.steps - 1 - step);
      }
      __syncwarp();
      if (step == range.first) ptx::let_next_grid_start();
      ring.advance();
    } while (++step < range.first + range.steps);
  }

 private:
  const Arguments& arguments;
  const Tile tile;
  const Range range;
  const TokenRun tokens;  // if they run along K
  const ShareA a;
  const ShareOf<PanelB, GEMM_B_HALVES> b;

  INLINE Producer(const Arguments& arguments, Rank rank, const Tile& tile, Range range)
      : arguments(arguments),
        tile(tile),
        range(range),
        tokens(tokens_along_k ? arguments.experts.tokens_of(tile.batch[0]) : TokenRun{}),
        a(arguments.a, rank.n, rank.sharing_a(), tile.row, tile.batch),
        b(arguments.b[0], rank.m, rank.sharing_b(), tile.column, tile.batch) {}
};
