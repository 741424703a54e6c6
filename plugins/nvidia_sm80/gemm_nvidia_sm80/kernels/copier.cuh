// Filling the ring with cp.async.
#pragma once
#include "block_scales.cuh"
#include "ptx/copies.cuh"
#include "shape.cuh"

// One thread's share of one panel. The threads cover a patch of it at once, and each copy moves on by a patch.
//
// Only the last step is checked against K. In the others a vector is copied whole or not at all: what it holds
// beyond the last line only reaches sums beyond D, and lies inside the array, since another row follows.
template <class Panel> class PanelCopier {
  static constexpr int element_bytes = Panel::element_bytes;
  static constexpr int size = Panel::copy_bytes, row_copies = Panel::row_bytes / size;
  static constexpr int patch_copies = smaller(row_copies, larger(8, threads / Panel::rows));
  static constexpr int patch_rows = smaller(Panel::rows, threads / patch_copies);
  static constexpr int patches_across = row_copies / patch_copies;
  static_assert(patch_rows % 8 == 0 || !on_tensor_cores);

 public:
  static constexpr int copies = Panel::rows / patch_rows * patches_across;

  INLINE PanelCopier(const Input& input, int first_line, int lines, const Tile& tile, KRange range)
      : pitch(input.pitch_bytes), place(Panel::at(own_row(), own_element() * element_bytes)) {
    const int line = first_line + (Panel::k_major ? own_row() : own_element());
    const int k = tile.terms.first + range.first * step_k + own_k();
    from = input.data + tile.batch[0] * input.batch_bytes[0] + tile.batch[1] * input.batch_bytes[1] +
           (Panel::k_major ? line : k) * pitch + i64(Panel::k_major ? k : line) * element_bytes;
    lines_left = has_share() ? lines - line : 0;
    if constexpr (is_chained) place = ptx::opaque(place), patch_gap = ptx::opaque(patch_rows * pitch);
  }

  // Copies the step that is `ahead` of the first, of which `depth` elements lie inside K.
  // `shift` is added to each global address, to reach a gate's up half.
  INLINE void copy_ragged(SharedAddress stage, int ahead, int depth, i64 shift = 0) const {
    if (!has_share()) return;
    const int k_left = depth - own_k();
    const int rows_left = Panel::k_major ? lines_left : k_left, length = Panel::k_major ? k_left : lines_left;
#pragma unroll
    for (int copy = 0; copy < copies; ++copy) {
      const int elements = down(copy) < rows_left ? length - right(copy) / element_bytes : 0;
      ptx::copy_async<size>(to(stage, copy), source(copy) + shift + ahead * step_bytes(),
                            min(max(elements, 0), size / element_bytes) * element_bytes);
    }
  }

  // A step's copies must be made in order.
  INLINE void copy_whole(SharedAddress stage, int copy, i64 shift = 0) {
    const int line = Panel::k_major ? down(copy) : right(copy) / element_bytes;
    if (is_chained && copy % patches_across == 0) cursor = copy ? cursor + patch_gap : from + shift;
    const u8* address = is_chained ? cursor + right(copy) : source(copy) + shift;
    if (line < lines_left) ptx::copy_async<size>(to(stage, copy), address);
  }

  INLINE void advance() { from += step_bytes(); }
  INLINE void stop() { lines_left = 0; }

 private:
  const i64 pitch;
  u32 place;
  const u8* from;
  int lines_left;
  // A turned panel has four times the copies. Left to itself, ptxas works out both addresses of each from nothing,
  // which is faster only if A alone is turned. Otherwise the addresses are chained: each is the last one plus a gap.
  static constexpr bool is_chained = size < vector_bytes && PanelB::k_major;
  i64 patch_gap;
  const u8* cursor;

  INLINE static int own_row() { return threadIdx.x / patch_copies; }
  INLINE static int own_element() { return threadIdx.x % patch_copies * (size / element_bytes); }
  INLINE static int own_k() { return Panel::k_major ? own_element() : own_row(); }
  INLINE static bool has_share() { return patch_rows * patch_copies == threads || own_row() < patch_rows; }
  static constexpr int down(int copy) { return copy / patches_across * patch_rows; }
  static constexpr int right(int copy) { return copy % patches_across * patch_copies * size; }

  INLINE i64 step_bytes() const { return Panel::k_major ? Panel::row_bytes : step_k * pitch; }
  INLINE const u8* source(int copy) const { return from + down(copy) * pitch + right(copy); }
  INLINE SharedAddress to(SharedAddress stage, int copy) const {
    return Panel::moved(stage + place, down(copy), right(copy));
  }
};

#if GEMM_PACKED
#include "packed_copier.cuh"
using CopierB = PackedCopier;
#else
// A panel for each half of B.
class CopierB {
  static constexpr int half_copies = PanelCopier<PanelB>::copies;

 public:
  static constexpr int copies = halves * half_copies;

  INLINE CopierB(const Arguments& arguments, const Tile& tile, KRange range)
      : gate(arguments.b.half[0], tile.column, arguments.epilogue.n, tile, range),
        to_up(arguments.b.half[halves - 1].data - arguments.b.half[0].data) {}

  INLINE void copy_ragged(SharedAddress stage, int ahead, int depth) const {
    gate.copy_ragged(stage, ahead, depth);
    if constexpr (halves == 2) gate.copy_ragged(stage + PanelB::bytes, ahead, depth, to_up);
  }

  INLINE void copy_whole(SharedAddress stage, int copy) {
    const int half = copy / half_copies;
    gate.copy_whole(stage + half * PanelB::bytes, copy % half_copies, half * to_up);
  }

  INLINE void advance() { gate.advance(); }
  INLINE void stop() { gate.stop(); }

 private:
  PanelCopier<PanelB> gate;
  const i64 to_up;  // from the gate's half, in bytes
};
#endif

// One thread's share of a whole stage.
class Copier {
 public:
  INLINE Copier(const Arguments& arguments, const Tile& tile, KRange range)
      : a(arguments.a, tile.row, tile.end_row(arguments.epilogue), tile, range),
        b(arguments, tile, range),
        scales(arguments, tile, range),
        steps_left(range.steps),
        last_depth(tile.depth(arguments) - (range.first + range.steps - 1) * step_k) {}

  INLINE void copy_last_step(SharedAddress stage) {
    a.copy_ragged(stage, steps_left - 1, last_depth);
    b.copy_ragged(stage, steps_left - 1, last_depth);
    scales.copy(stage, 0);
    count_step();
  }

  // Issues one of `shares` equal runs of the next step's copies. Once K has run out, it copies nothing.
  template <int share, int shares> INLINE void copy_share(SharedAddress stage) {
    constexpr int of_a = PanelCopier<PanelA>::copies, copies = of_a + CopierB::copies;
    for_each_index<ceil_div(share * copies, shares), ceil_div((share + 1) * copies, shares)>([&]<int copy>() {
      if constexpr (copy < of_a) {
        a.copy_whole(stage, copy);
      } else {
        b.copy_whole(stage, copy - of_a);
      }
    });
    if (block_scaled && share == 0 && steps_left > 0) scales.copy(stage, steps_left);
    if constexpr (share == shares - 1) a.advance(), b.advance(), count_step();
  }

 private:
  PanelCopier<PanelA> a;
  CopierB b;
  const ScaleCopier scales;
  int steps_left;
  const int last_depth;

  INLINE void count_step() {
    if (--steps_left == 0) a.stop(), b.stop();
  }
};
