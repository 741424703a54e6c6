// Writing D through shared memory, in slices of 64 rows by 128 bytes. `slices.py` makes the tensor maps.
//
// Sums come as the tensor cores hold them. A warp has 16 rows. For each group of 8 columns a lane has 4 sums: two
// neighbours in row lane / 4, and the two that lie 8 rows below.
#pragma once
#include "epilogue.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

enum class Store { tma, vector, direct };
constexpr Store store_path = Store::GEMM_STORE;

// With swapped operands, the rows of a tile are contiguous in memory, and stmatrix transposes each slice.
constexpr bool transposed_output = GEMM_COLUMN_MAJOR_OUTPUT && store_path != Store::direct;

constexpr int output_bytes = sizeof(Epilogue::Output);
constexpr int warp_rows = 16, group_columns = 8;
constexpr int matrix_side = 8;  // a warp's part of a group is two such matrices, one above the other
constexpr int row_lanes = 4;    // that share a row of one
constexpr int slice_rows = 64, slice_bytes = slice_rows * swizzle_bytes;
constexpr int slice_groups = swizzle_bytes / output_bytes / group_columns;
static_assert(!transposed_output || output_bytes == 2, "stmatrix moves 16-bit elements");

// A lane's part of a warp's 16 rows, in the order of its sums.
using SliceWords = u32[slice_bytes / warpgroup_threads / sizeof(u32)];

// For Store::tma.
struct SliceMaps {
  TensorMap whole, narrow;  // the narrow slice ends a tile

  template <int tile_n> INLINE void prefetch() const {
    if constexpr (store_path == Store::tma && tile_n * output_bytes >= swizzle_bytes) ptx::prefetch_map(whole);
    if constexpr (store_path == Store::tma && tile_n * output_bytes % swizzle_bytes != 0) ptx::prefetch_map(narrow);
  }
};

// Where a lane's pair of neighbours lies, from its first. Pairs 2g and 2g + 1 are the upper and the lower of group g.
constexpr int rows_to_pair(int pair) { return pair % 2 * matrix_side; }
constexpr int columns_to_pair(int pair) { return pair / 2 * group_columns; }

INLINE BoxOrigin slice_origin(int row, int column, const int (&batch)[2]) {
  return {transposed_output ? row : column, transposed_output ? column : row, {batch[0], batch[1]}};
}

template <int group_count> struct Slice {
  static constexpr int columns = group_count * group_columns;

  // The length of a line in the staging buffer. TMA wants those of a narrower slice back to back.
  static constexpr int pitch = store_path == Store::tma && !transposed_output ? columns * output_bytes : swizzle_bytes;

  // `epilogue` stands at the lane's first sum. For a gate, the sums of the up half lie `to_up` further on.
  template <bool with_alpha, int output = 0, int to_up = 0, class Sum>
  INLINE static void round(const Epilogue& epilogue, const Sum* sums, SliceWords& words) {
#pragma unroll
    for (int pair = 0; pair < 2 * group_count; ++pair) {
      const int down = rows_to_pair(pair), right = columns_to_pair(pair);
      const Sum* const two = sums + 2 * pair;
      const auto packed =
          epilogue.apply<with_alpha, output>(sums_of(two[0], two[to_up]), sums_of(two[1], two[to_up + 1]), down, right);
#pragma unroll
      for (int word = 0; word < packed.size; ++word) words[pair * packed.size + word] = packed.words[word];
    }
  }

  // The same for a gate's gradient, whose saved arguments have come through `unstage`.
  template <int output, class Sum>
  INLINE static void round_gradient(const Epilogue& epilogue, const Sum* sums, const SliceWords& z,
                                    const SliceWords& up, SliceWords& words) {
#pragma unroll
    for (int pair = 0; pair < 2 * group_count; ++pair) {
      words[pair] = epilogue.gradient<true, output>(sums[2 * pair], sums[2 * pair + 1], widened(z[pair]),
                                                    widened(up[pair]), rows_to_pair(pair), columns_to_pair(pair)).words[0];
    }
  }

  // Puts a warp's rows into one quarter of the slice.
  INLINE static void stage(const SliceWords& words, SharedAddress staging, int quarter) {
    if constexpr (output_bytes == 2) {
      stage_matrices(words, staging, quarter);
    } else {
      stage_pairs(words, staging, quarter);
    }
  }

  // The reverse, for 16-bit elements. An odd last group brings along words that mean nothing.
  INLINE static void unstage(SliceWords& words, SharedAddress staging, int quarter) {
    for_each_line(staging, quarter, [&]<int two_groups>(SharedAddress line) {
      ptx::load_matrices<transposed_output>(&words[4 * two_groups], line);
    });
  }

  INLINE static void load(const SliceMaps& maps, SharedAddress staging, BoxOrigin origin, ptx::Mbarrier done) {
    ptx::load_box(group_count < slice_groups ? maps.narrow : maps.whole, origin, staging, done);
  }

  INLINE static void store(const SliceMaps& maps, SharedAddress staging, BoxOrigin origin) {
    ptx::store_box(group_count < slice_groups ? maps.narrow : maps.whole, origin, staging);
  }

  // For lines that TMA cannot address or clip. Eight threads of a warpgroup take a line: aligned vectors for its
  // middle, and single elements for the bytes before the first of them and after the last.
  INLINE static void copy_out(const Strided& d, Extent extent, SharedAddress staging, BoxOrigin origin, int thread) {
    using Element = Bits<output_bytes>;
    constexpr int line_threads = swizzle_bytes / vector_bytes, lines_at_once = warpgroup_threads / line_threads;
    const auto [m, n] = extent;
    const int lines = transposed_output ? min(columns, n - origin.outer) : min(slice_rows, m - origin.outer);
    const int length = transposed_output ? min(slice_rows, m - origin.inner) : min(columns, n - origin.inner);
    const int bytes = max(length, 0) * output_bytes, place = thread % line_threads;
    const i64 stride = transposed_output ? d.column_stride : d.row_stride;

#pragma unroll 1
    for (int line = thread / line_threads; line < lines; line += lines_at_once) {
      u8* to = reinterpret_cast<u8*>(d.matrix<Element>(origin.batch) + (origin.outer + line) * stride + origin.inner);
      const auto from = [&](int byte) { return address(staging, line, byte); };
      const auto copy_element = [&](int byte) {
        *reinterpret_cast<Element*>(to + byte) = ptx::load_shared<Element>(from(byte));
      };
      // The line's first whole vector in global memory starts at byte `head`, and its last one ends at `tail`.
      const int head = min(int(-reinterpret_cast<u64>(to) % vector_bytes), bytes);
      const int tail = bytes - (bytes - head) % vector_bytes;
      if (const int byte = place * vector_bytes; head + byte < tail) {
        const uint4 low = ptx::load_shared<uint4>(from(byte));
        const uint4 high = head ? ptx::load_shared<uint4>(from(byte + vector_bytes)) : low;
        *reinterpret_cast<uint4*>(to + head + byte) = shifted_vector(low, high, head);
      }
      if (const int byte = place * output_bytes; byte < head) copy_element(byte);
      if (const int byte = tail + place * output_bytes; byte < bytes) copy_element(byte);
    }
  }

 private:
  template <class Element = Epilogue::Output> INLINE static Real2 widened(u32 word) {
    return {widen(Element{u16(word)}), widen(Element{u16(word >> 16)})};
  }

  INLINE static SharedAddress address(SharedAddress staging, int line, int byte) {
    return staging + swizzled(line * pitch + byte, pitch);
  }

  // One stmatrix takes two groups, which are two by two matrices of 8×8. Each lane addresses one line of one of them.
  template <class Visit> INLINE static void for_each_line(SharedAddress staging, int quarter, Visit visit) {
    const int lane = ptx::lane(), own_line = lane % matrix_side;
    const int in_lower_matrix = lane / matrix_side % 2, in_second_group = lane / (2 * matrix_side);
    for_each_index<0, ceil_div(group_count, 2)>([&]<int two_groups>() {
      // The lane's matrix, counted down and across the slice. A line of it is one vector long.
      const int down = warp_rows / matrix_side * quarter + in_lower_matrix, across = 2 * two_groups + in_second_group;
      const SharedAddress line = transposed_output
                                     ? address(staging, matrix_side * across + own_line, down * vector_bytes)
                                     : address(staging, matrix_side * down + own_line, across * vector_bytes);
      visit.template operator()<two_groups>(line);
    });
  }

  INLINE static void stage_matrices(const SliceWords& words, SharedAddress staging, int quarter) {
    for_each_line(staging, quarter, [&]<int two_groups>(SharedAddress line) {
      constexpr int matrices = 2 * smaller(2, group_count - 2 * two_groups);
      ptx::store_matrices<matrices, transposed_output>(line, &words[4 * two_groups]);
    });
  }

  // A pair of 32-bit elements is 8 bytes, so shared memory takes four rows of a group in each pass. The swizzle leaves
  // those rows on the same banks in twos: neighbours in a whole slice, and rows two apart in a half one. So in each
  // pass, one row of every such two stores a twin group instead, which lies on the other banks.
  static constexpr bool is_whole = pitch == swizzle_bytes, is_half = pitch == swizzle_bytes / 2;
  static constexpr int groups_to_twin = is_whole && group_count == slice_groups ? 2 : is_half ? 1 : 0;
  static constexpr int rows_to_clash = is_whole ? 1 : 2;

  INLINE static void stage_pairs(const SliceWords& words, SharedAddress staging, int quarter) {
    const int lane = ptx::lane();
    const bool takes_twin = lane & (rows_to_clash * row_lanes);
    for_each_index<0, 2 * group_count>([&]<int pair>() {
      constexpr int twin = pair ^ (2 * groups_to_twin);
      const int row = warp_rows * quarter + rows_to_pair(pair) + lane / row_lanes;
      const int column = (takes_twin ? twin : pair) / 2 * group_columns + lane % row_lanes * 2;
      ptx::store_shared(address(staging, row, column * output_bytes), takes_twin ? words[2 * twin] : words[2 * pair],
                        takes_twin ? words[2 * twin + 1] : words[2 * pair + 1]);
    });
  }
};
