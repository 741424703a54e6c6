// The producer: one thread that keeps the ring full.
#pragma once
#include "ptx/shared.cuh"
#include "shape.cuh"

// This block's share of one tile's panel. Blocks that share a K-major panel divide its lines. Those that share
// an MN-major one divide the k of each box.
//
// TMA takes several times as long to zero-fill a line beyond the edge of a matrix as to load one. So a box that
// would cross the edge is cut short, and one that lies beyond it takes the first lines of the matrix instead.
// What a stage holds beyond the edge only reaches sums beyond D. No box is skipped: its bytes are also what
// keeps a peer from getting a lap ahead.
template <class Panel> class PanelShare {
 public:
  INLINE PanelShare(const Input& input, int share, u16 sharers, int first_line, const int (&batch)[2])
      : input(input), sharers(sharers) {
    const int own_line = Panel::k_major ? share * box_lines : 0;
    line = first_line + own_line;
    k_offset = Panel::k_major ? 0 : share * (slab_k / Panel::sharers);
    offset = Panel::offset + (own_line + k_offset) * swizzle_bytes;
    inner_batch = batch[0] * input.batched[0], outer_batch = batch[1] * input.batched[1];
    map = is_short(line) ? &input.edge_map : &input.map;
#pragma unroll
    for (int first = 0; first < Panel::lines; first += box_lines) {
      bytes += (is_short(first_line + first) ? input.edge_lines : box_lines) * swizzle_bytes;
    }
  }

  int bytes = 0;  // of the whole panel, whichever block loads them

  // The clusters that read these lines take the slabs in turns.
  INLINE void prefetch(int first_slab, int end_slab, int turn) const {
#pragma unroll 1
    for (int slab = first_slab + turn; slab < end_slab; slab += input.readers) {
      for_each_box(slab * slab_k, [&](BoxOrigin at, int) { ptx::prefetch_box(*map, at); });
    }
  }

  INLINE void load(int k, SharedAddress slab, ptx::Mbarrier full) const {
    if constexpr (Panel::eviction == ptx::Eviction::normal) {
      load_boxes(k, slab, full);
    } else {
      load_boxes(k, slab, full, ptx::l2_policy<Panel::eviction>());
    }
  }

 private:
  static constexpr int box_lines = Panel::k_major ? Panel::lines / Panel::sharers : slab_k;

  const Input& input;
  const TensorMap* map;
  u16 sharers;
  int line, k_offset, offset, inner_batch, outer_batch;

  INLINE bool is_short(int first_line) const {
    return Panel::k_major && input.edge_lines > 0 && first_line + input.edge_lines >= input.lines;
  }

  template <class... Policy> INLINE void load_boxes(int k, SharedAddress slab, ptx::Mbarrier full, Policy... policy) const {
    for_each_box(k, [&](BoxOrigin at, int box_offset) {
      if constexpr (Panel::sharers > 1) {
        ptx::multicast_box(*map, at, slab + offset + box_offset, full, policy..., sharers);
      } else {
        ptx::load_box(*map, at, slab + offset + box_offset, full, policy...);
      }
    });
  }

  template <class Visit> INLINE void for_each_box(int k, Visit visit) const {
#pragma unroll
    for (int first = 0; first < (Panel::k_major ? box_lines : Panel::lines); first += box_lines) {
      const int start = line + first < input.lines ? line + first : 0;
      visit(BoxOrigin{Panel::k_major ? k : start, Panel::k_major ? start : k + k_offset, {inner_batch, outer_batch}},
            first * swizzle_bytes);
    }
  }
};

class Producer {
 public:
  INLINE Producer(const Arguments& arguments, Rank rank, u32 job)
      : Producer(arguments, rank, Tile(arguments, rank, job), Range(arguments, rank, job)) {}

  // Draws the start of the tile into L2, while the kernel ahead of this one is still finishing.
  INLINE void prefetch(int steps) const {
    const int first = range.first * slabs, end = first + min(steps, range.steps) * slabs;
    a.prefetch(first, end, tile.column / (tile_n * cluster_n));
    b.prefetch(first, end, tile.row / (tile_m * cluster_m));
  }

  INLINE void load_tile(Ring<stages>& ring) const {
#pragma unroll 1
    for (int step = range.first; step < range.first + range.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      ring.full().arrive_expecting(slabs * (a.bytes + b.bytes));
      // As late as it can be, so that all the set-up, and the fetching of this code, is done by then.
      if (step == range.first) ptx::wait_for_previous_grid();
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
        const SharedAddress to = shared_base() + ring.stage * stage_bytes + slab * slab_bytes;
        a.load((step * slabs + slab) * slab_k, to, ring.full());
        b.load((step * slabs + slab) * slab_k, to, ring.full());
      }
      if (step == range.first) ptx::let_next_grid_start();
    }
  }

 private:
  const Tile tile;
  const Range range;
  const PanelShare<PanelA> a;
  const PanelShare<PanelB> b;

  INLINE Producer(const Arguments& arguments, Rank rank, const Tile& tile, Range range)
      : tile(tile),
        range(range),
        a(arguments.a, rank.n, rank.sharing_a(), tile.row, tile.batch),
        b(arguments.b, rank.m, rank.sharing_b(), tile.column, tile.batch) {}
};
