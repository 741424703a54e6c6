// Writing a tile through shared memory, in slices of 64 rows by 128 bytes.
//
// All SMs finish their tiles at about the same time, and L2 cannot take that burst at once. So a consumer
// writes only its first few slices straight away. It keeps the rest in registers, already rounded, starts on
// its next tile, and writes one of them in each step of that tile's mainloop.
#pragma once
#include "ptx/shared.cuh"
#include "shape.cuh"

constexpr int output_bytes = sizeof(Epilogue::Output);
constexpr int slice_bytes = mma_rows * swizzle_bytes;
constexpr int slice_groups = swizzle_bytes / output_bytes / group_columns;
constexpr int strip_slices = ceil_div(groups, slice_groups);
constexpr int slices = strips * strip_slices;
constexpr int held_slices = GEMM_HELD_SLICES;
constexpr int staging_buffers = GEMM_STAGING_BUFFERS;  // for each consumer

// With swapped operands, the rows of a tile are contiguous in memory, and stmatrix transposes each slice.
constexpr bool transposed_output = GEMM_COLUMN_MAJOR_OUTPUT && store_path != Store::direct;

// A thread's part of a slice, in the order of its sums.
using SliceWords = u32[slice_bytes / warpgroup_threads / sizeof(u32)];

template <int index> struct Slice {
  static constexpr int strip = index / strip_slices;
  static constexpr int first_group = index % strip_slices * slice_groups;
  static constexpr int group_count = smaller(slice_groups, groups - first_group);
  static constexpr int columns = group_count * group_columns;

  // The length of a line in the staging buffer. TMA wants those of a narrower slice back to back.
  static constexpr int pitch = store_path == Store::tma && !transposed_output ? columns * output_bytes : swizzle_bytes;
};

class StagedOutput {
 public:
  INLINE StagedOutput(const Arguments& arguments, Consumer consumer) : arguments(arguments), consumer(consumer) {}

  // Nothing may still be held.
  INLINE void take(Sums& sums, const Tile& finished) {
    tile = finished;
    if constexpr (scales_first) scale(sums);
    for_each_index<0, first_held>([&]<int index>() {
      SliceWords words;
      round<index>(sums, words);
      write<index>(words);
    });
    for_each_index<first_held, slices>([&]<int index>() { round<index>(sums, held[index - first_held]); });
    next = first_held;
    // Consumers write in different steps, so that one of them always has wgmmas to issue.
    countdown = 1 + (consumer.index + (first_held > 0)) * arguments.slice_steps / consumers;
  }

  INLINE void write_one_held() {
    if (held_slices == 0 || next == slices || --countdown > 0) return;
    for_each_index<first_held, slices>([&]<int index>() {
      if (index == next) write<index>(held[index - first_held]);
    });
    ++next;
    countdown = arguments.slice_steps;
  }

  INLINE void flush() {
    for_each_index<first_held, slices>([&]<int index>() {
      SliceWords& words = held[index - first_held];
      if (index >= next) write<index>(words);
#pragma unroll
      for (u32& word : words) word = 0;  // which tells the compiler that the registers are free
    });
    next = slices;
  }

  // Shared memory must outlast the stores that read it.
  INLINE void close() {
    flush();
    if (store_path == Store::tma && is_issuer()) ptx::wait_for_store_reads<0>();
  }

 private:
  static_assert(!transposed_output || output_bytes == 2, "stmatrix moves 16-bit elements");
  static_assert(staging_offset + consumers * staging_buffers * slice_bytes <= barriers_offset);
  static constexpr bool scales_first = Epilogue::is_plain && output_bytes == 2;
  static constexpr int first_held = slices - held_slices;

  const Arguments& arguments;
  const Consumer consumer;
  Tile tile;  // the one that is being written
  SliceWords held[held_slices ? held_slices : 1];
  int next = slices, countdown = 0;  // the slice to write next, and the steps until then
  int buffer = 0;

  INLINE bool is_issuer() const { return consumer.warp == 0 && ptx::elect(); }

  // The tensor cores wait while a tile is rounded, and at alpha = 1 this branch halves that time.
  INLINE void scale(Sums& sums) const {
    if (const float alpha = arguments.epilogue.alpha; alpha != 1.0f) for_each_sum(sums, [&](Sum& sum) { sum *= alpha; });
  }

  template <int index> INLINE void round(const Sums& sums, SliceWords& words) const {
    using Own = Slice<index>;
    // A slice beyond D is never stored. The branch also keeps ptxas from starting every slice's loads before it
    // uses any, which spills.
    if (Epilogue::has_terms && tile.column + Own::first_group * group_columns >= arguments.epilogue.n) return;
    const Epilogue epilogue(arguments.epilogue, tile.batch, tile.row + consumer.row(Own::strip),
                            tile.column + consumer.column(Own::first_group));
#pragma unroll
    for (int pair = 0; pair < 2 * Own::group_count; ++pair) {
      const Sum* two = &sums[Own::strip][4 * Own::first_group + 2 * pair];
      const auto packed = epilogue.apply<!scales_first>(two[0], two[1], pair % 2 * 8, pair / 2 * group_columns);
#pragma unroll
      for (int word = 0; word < packed.size; ++word) words[pair * packed.size + word] = packed.words[word];
    }
  }

  template <int index> INLINE void write(const SliceWords& words) {
    using Own = Slice<index>;
    constexpr bool by_tma = store_path == Store::tma;
    const SharedAddress staging =
        shared_base() + staging_offset + (consumer.index * staging_buffers + buffer) * slice_bytes;
    buffer = buffer + 1 == staging_buffers ? 0 : buffer + 1;
    const int row = tile.row + consumer.first_row(Own::strip), column = tile.column + Own::first_group * group_columns;
    const BoxOrigin origin{transposed_output ? row : column, transposed_output ? column : row,
                           {tile.batch[0], tile.batch[1]}};

    // At the barrier, this slice is staged, and the next slice's buffer has been emptied. A lone buffer
    // needs a barrier for each.
    if constexpr (staging_buffers == 1) {
      if (by_tma && is_issuer()) ptx::wait_for_store_reads<0>();
      consumer.sync();
    }
    stage<Own>(words, staging);
    if constexpr (by_tma) ptx::fence_shared_for_async();
    if constexpr (by_tma && staging_buffers > 1) {
      if (is_issuer()) ptx::wait_for_store_reads<staging_buffers - 2>();
    }
    consumer.sync();
    if constexpr (!by_tma) {
      copy_out(staging, origin, Own::columns);
    } else if (is_issuer()) {
      ptx::store_box(Own::group_count < slice_groups ? arguments.narrow_d : arguments.d, origin, staging);
      ptx::commit_stores();
    }
  }

  template <class Own> INLINE void stage(const SliceWords& words, SharedAddress staging) const {
    const int lane = ptx::lane();
    const auto at = [&](int line, int byte) { return staging + swizzled(line * Own::pitch + byte, Own::pitch); };
    if constexpr (output_bytes == 2) {
      for_each_index<0, ceil_div(Own::group_count, 2)>([&]<int pair>() {
        // This lane addresses line lane % 8 of one 8×8 matrix. `rows` counts such matrices down the slice.
        const int rows = 2 * consumer.warp + lane / 8 % 2, group = 2 * pair + lane / 16;
        const SharedAddress line = transposed_output ? at(8 * group + lane % 8, rows * vector_bytes)
                                                     : at(8 * rows + lane % 8, group * vector_bytes);
        ptx::store_matrices<2 * smaller(2, Own::group_count - 2 * pair), transposed_output>(line, &words[4 * pair]);
      });
    } else {
#pragma unroll
      for (int pair = 0; pair < 2 * Own::group_count; ++pair) {
        const int line = 16 * consumer.warp + 8 * (pair % 2) + lane / 4;
        ptx::store_shared(at(line, consumer.column(pair / 2) * output_bytes), words[2 * pair], words[2 * pair + 1]);
      }
    }
  }

  // For a D whose lines TMA cannot address. Eight threads take a line: aligned vectors for its middle, and
  // single elements for the bytes before the first of them and after the last.
  INLINE void copy_out(SharedAddress staging, BoxOrigin origin, int columns) const {
    using Element = Bits<output_bytes>;
    constexpr int line_threads = swizzle_bytes / vector_bytes, lines_at_once = warpgroup_threads / line_threads;
    const auto& [d, c, bias, scale_a, scale_b, m, n, alpha, beta] = arguments.epilogue;
    const int lines = transposed_output ? min(columns, n - origin.outer) : min(mma_rows, m - origin.outer);
    const int length = transposed_output ? min(mma_rows, m - origin.inner) : min(columns, n - origin.inner);
    const int bytes = max(length, 0) * output_bytes, place = consumer.thread() % line_threads;
    const i64 pitch = transposed_output ? d.column_stride : d.row_stride;

#pragma unroll 1
    for (int line = consumer.thread() / line_threads; line < lines; line += lines_at_once) {
      u8* to = reinterpret_cast<u8*>(d.matrix<Element>(origin.batch) + (origin.outer + line) * pitch + origin.inner);
      const auto from = [&](int byte) { return staging + swizzled(line * swizzle_bytes + byte, swizzle_bytes); };
      const auto copy_element = [&](int byte) {
        *reinterpret_cast<Element*>(to + byte) = ptx::load_shared<Element>(from(byte));
      };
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
};
