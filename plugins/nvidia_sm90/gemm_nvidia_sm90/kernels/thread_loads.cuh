// Warpgroups that fill the ring in TMA's place, where the rows of A or B do not start on 16 bytes. For a short product
// that is quicker than a launch that copies them first. They swizzle as TMA would.
//
//   Load::pair      Rows are whole pairs of elements, on 4 bytes. cp.async copies them.
//   Load::element   Rows start anywhere. Each element goes through a register.
//
// The warpgroups take the steps in turn. Terms beyond K become zeros. What a stage holds beyond the last line only
// reaches sums beyond D.
#pragma once
#include "jobs.cuh"
#include "ptx/copies.cuh"

// One thread's share of one panel. A row is 128 bytes of the contiguous axis. Each warp has every fourth row, and each
// of its lanes has one pair of that row.
template <class Panel> class ThreadShare {
  static constexpr int element_bytes = sizeof(u16), pair_bytes = 2 * element_bytes;
  static constexpr int turns = Panel::lines / warpgroup_warps;
  static_assert(sizeof(typename Panel::Element) == element_bytes);

 public:
  INLINE ThreadShare(const Rows& rows, int first_line, const int (&batch)[2])
      : pitch(rows.pitch_bytes),
        start(rows.data + batch[0] * rows.batch_bytes[0] + batch[1] * rows.batch_bytes[1] +
              i64(first_line + own_line()) * (Panel::k_major ? pitch : element_bytes)),
        lines_left(rows.lines - first_line - own_line()),
        depth(rows.depth) {}

  // The slab from `k` on. A short product runs this code once, from a cold cache, so it is kept short.
  template <bool is_last> INLINE void copy(SharedAddress stage, int k) const {
    for_each_pair<is_last, 8>(k, [&](int turn, const u8* from, int count) {
      ptx::copy_word_or_zero(place(stage, turn), from, count > 0);
    });
  }

  // A slab's elements, on their way through the registers.
  struct Loaded {
    u32 elements[turns][2] = {};

    INLINE void store(SharedAddress stage) const {
      constexpr u32 low_halves = 0x5410;
#pragma unroll
      for (int turn = 0; turn < turns; ++turn) {
        ptx::store_shared(place(stage, turn), __byte_perm(elements[turn][0], elements[turn][1], low_halves));
      }
    }
  };

  template <bool is_last> INLINE Loaded load(int k) const {
    Loaded loaded;
    for_each_pair<is_last, turns>(k, [&](int turn, const u8* from, int count) {
      if (count > 0) loaded.elements[turn][0] = ptx::load_half_word(from);
      if (count > 1) loaded.elements[turn][1] = ptx::load_half_word(from + element_bytes);
    });
    return loaded;
  }

 private:
  const u32 pitch;
  const u8* const start;
  const int lines_left, depth;

  INLINE static int own_row() { return threadIdx.x / warp_threads % warpgroup_warps; }
  INLINE static int own_line() { return Panel::k_major ? own_row() : 2 * ptx::lane(); }
  INLINE static int own_k() { return Panel::k_major ? 2 * ptx::lane() : own_row(); }

  // Calls `visit` with each pair's turn and source, and with how many of its elements may be read. Another row follows
  // each row of a slab that is not the last, so only the last is checked closely.
  template <bool is_last, int unrolled, class Visit> INLINE void for_each_pair(int k, Visit visit) const {
    constexpr int box_rows = Panel::k_major ? Panel::lines : Panel::slab_k;
    const int k_left = depth - k - own_k();
    i64 from = i64(start) + i64(k + own_k()) * (Panel::k_major ? element_bytes : pitch);
    hide_from_compiler(from);
#pragma unroll
    for (int box = 0; box < Panel::lines; box += box_rows) {
      const int rows_left = Panel::k_major ? lines_left : k_left;
      const int length = Panel::k_major ? k_left : lines_left - box;
      if (!Panel::k_major && length <= 0) continue;
#pragma unroll unrolled
      for (int down = 0; down < box_rows; down += warpgroup_warps) {
        if (Panel::k_major && !is_last && down >= rows_left) continue;
        const int count = !is_last ? 2 : down < rows_left ? min(max(length, 0), 2) : 0;
        const u8* const source = reinterpret_cast<const u8*>(from + u64(u32(down)) * pitch) + box * element_bytes;
        visit((box + down) / warpgroup_warps, source, count);
      }
    }
  }

  // The swizzle repeats after eight rows.
  INLINE static SharedAddress place(SharedAddress stage, u32 turn) {
    const u32 row = turn * warpgroup_warps, offset = (own_row() + row % 8) * swizzle_bytes + ptx::lane() * pair_bytes;
    return stage + Panel::offset + swizzled(offset, swizzle_bytes) + row / 8 * 8 * swizzle_bytes;
  }
};

class ThreadLoader {
 public:
  INLINE ThreadLoader(const Arguments& arguments, Ring<stages> ring, int group)
      : arguments(arguments), ring(ring), turn(group) {}

  INLINE void run(Rank rank) {
    for_each_job(arguments, [&](u32 job) { load_tile(Tile(arguments, rank, job), Range(arguments, rank, job)); });
    if constexpr (load_path == Load::pair) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
    ring.drain();
  }

 private:
  static_assert(slabs == 1 && cluster_m * cluster_n == 1 && loader_groups <= stages);

  const Arguments& arguments;
  Ring<stages> ring;
  int turn;  // steps until this warpgroup's next

  INLINE void load_tile(const Tile& tile, Range range) {
    const ThreadShare<PanelA> a(arguments.a, tile.row, tile.batch);
    const ThreadShare<PanelB> b(arguments.b[0], tile.column, tile.batch);
    ptx::wait_for_previous_grid();
#pragma unroll 1
    for (int step = range.first; step < range.first + range.steps; ++step, ring.advance()) {
      if (turn-- > 0) continue;
      turn = loader_groups - 1;
      if (const int k = step * PanelA::slab_k; k + PanelA::slab_k < arguments.a.depth) {
        fill<false>(a, b, k);
      } else {
        fill<true>(a, b, k);
      }
      if (step == range.first) ptx::let_next_grid_start();
    }
  }

  template <bool is_last> INLINE void fill(const ThreadShare<PanelA>& a, const ThreadShare<PanelB>& b, int k) const {
    const SharedAddress stage = stage_address(ring.stage);
    if constexpr (load_path == Load::pair) {
      ring.wait_until_empty();
      a.copy<is_last>(stage, k);
      b.copy<is_last>(stage, k);
      ptx::arrive_when_copied(ring.full());
    } else {
      const auto of_a = a.load<is_last>(k);
      const auto of_b = b.load<is_last>(k);
      ring.wait_until_empty();
      of_a.store(stage);
      of_b.store(stage);
      ptx::fence_shared_for_async();
      ring.full().arrive();
    }
  }
};
