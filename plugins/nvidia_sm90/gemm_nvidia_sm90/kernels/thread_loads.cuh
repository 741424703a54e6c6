// Warpgroups that fill the ring in TMA's place, where the rows of A and B are poorly aligned. They swizzle as TMA would.
//
//   Load::vector    Rows start on 16 bytes. One warpgroup copies them with cp.async.
//   Load::element   Rows start anywhere. Each element goes through a register, so to hide the latency of the loads,
//                   several warpgroups take the steps in turn.
//
// Terms beyond K become zeros. What a stage holds beyond the last line only reaches sums beyond D.
#pragma once
#include "jobs.cuh"
#include "ptx/copies.cuh"

// One thread's share of one panel: the same `unit_bytes` of several rows. A row is 128 bytes of the contiguous axis.
template <class Panel> class ThreadShare {
  static constexpr int element_bytes = sizeof(u16), row_elements = swizzle_bytes / element_bytes;
  static constexpr int unit_bytes = load_path == Load::vector ? vector_bytes : sizeof(u32);
  static constexpr int unit_elements = unit_bytes / element_bytes, row_threads = swizzle_bytes / unit_bytes;
  static constexpr int rows_at_once = warpgroup_threads / row_threads;

 public:
  static constexpr int units = ceil_div(Panel::lines, rows_at_once);

  INLINE ThreadShare(const Rows& rows, int first_line, const int (&batch)[2])
      : pitch(rows.pitch_bytes),
        start(rows.data + batch[0] * rows.batch_bytes[0] + batch[1] * rows.batch_bytes[1] +
              i64(first_line + own_line()) * (Panel::k_major ? pitch : element_bytes)),
        lines_left(min(rows.lines - first_line, Panel::lines) - own_line()) {}

  // Calls `visit` with the index and the source of each unit of the slab from `k` on, and with how many of its elements
  // may be read. Another row follows each row of a slab that is not the last, so only the last is checked closely.
  template <bool is_last, class Visit> INLINE void for_each_unit(int k, int depth, Visit visit) const {
    const int k_left = depth - k - own_k();
    i64 from = i64(start) + i64(k + own_k()) * (Panel::k_major ? element_bytes : pitch);
    hide_from_compiler(from);
    for_each_index<0, units>([&]<int unit>() {
      constexpr int row = unit * rows_at_once;
      constexpr int down = Panel::k_major ? row : row % Panel::slab_k, right = row - down;
      const int rows_left = Panel::k_major ? lines_left : k_left, length = Panel::k_major ? k_left : lines_left - right;
      if (Panel::k_major ? down >= rows_left : length <= 0) return;
      const int count = !is_last ? unit_elements : down < rows_left ? min(max(length, 0), unit_elements) : 0;
      visit.template operator()<unit>(reinterpret_cast<const u8*>(from + u64(down) * pitch) + right * element_bytes, count);
    });
  }

  template <bool is_last> INLINE void copy(SharedAddress stage, int k, int depth) const {
    for_each_unit<is_last>(k, depth, [&]<int unit>(const u8* from, int count) {
      if constexpr (is_last) {
        ptx::copy_async<vector_bytes>(place(stage, unit), from, count * element_bytes);
      } else {
        ptx::copy_async<vector_bytes>(place(stage, unit), from);
      }
    });
  }

  struct Held {
    u32 elements[units][2] = {};

    INLINE void store(SharedAddress stage) const {
#pragma unroll
      for (int unit = 0; unit < units; ++unit) {
        ptx::store_shared(place(stage, unit), __byte_perm(elements[unit][0], elements[unit][1], 0x5410));
      }
    }
  };

  template <bool is_last> INLINE Held load(int k, int depth) const {
    Held held;
    for_each_unit<is_last>(k, depth, [&]<int unit>(const u8* from, int count) {
      if (count > 0) held.elements[unit][0] = ptx::load_half_word(from);
      if (count > 1) held.elements[unit][1] = ptx::load_half_word(from + element_bytes);
    });
    return held;
  }

 private:
  const u32 pitch;
  const u8* const start;
  const int lines_left;

  INLINE static int own_row() { return threadIdx.x % warpgroup_threads / row_threads; }
  INLINE static int own_element() { return threadIdx.x % row_threads * unit_elements; }
  INLINE static int own_line() { return Panel::k_major ? own_row() : own_element(); }
  INLINE static int own_k() { return Panel::k_major ? own_element() : own_row(); }

  // The swizzle repeats after eight rows.
  INLINE static SharedAddress place(SharedAddress stage, int unit) {
    const int row = unit * rows_at_once, offset = (own_row() + row % 8) * swizzle_bytes + own_element() * element_bytes;
    return stage + Panel::offset + swizzled(offset, swizzle_bytes) + row / 8 * 8 * swizzle_bytes;
  }
};

class ThreadLoader {
 public:
  INLINE ThreadLoader(const Arguments& arguments, Ring<stages> ring, int group)
      : arguments(arguments), ring(ring), turn(group) {}

  INLINE void run(Rank rank) {
    for_each_job(arguments, [&](u32 job) { load_tile(Tile(arguments, rank, job), Range(arguments, rank, job)); });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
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
      if (loader_groups > 1 && turn-- > 0) continue;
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
    const SharedAddress stage = shared_base() + ring.stage * stage_bytes;
    const int depth = arguments.a.depth;
    if constexpr (load_path == Load::vector) {
      ring.wait_until_empty();
      a.copy<is_last>(stage, k, depth);
      b.copy<is_last>(stage, k, depth);
      ptx::arrive_when_copied(ring.full());
    } else {
      const auto of_a = a.load<is_last>(k, depth);
      const auto of_b = b.load<is_last>(k, depth);
      ring.wait_until_empty();
      of_a.store(stage);
      of_b.store(stage);
      ptx::fence_shared_for_async();
      ring.full().arrive();
    }
  }
};
