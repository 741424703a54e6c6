// Writing a tile through shared memory, in slices of 64 rows by 128 bytes.
//
// All SMs finish their tiles at about the same time, and L2 cannot take that burst at once. So a consumer
// writes only its first few slices straight away. It keeps the rest in registers, already rounded, starts on
// its next tile, and writes one of them in each step of that tile's mainloop.
//
// A block with only one tile can do without buffers. It stages each slice in the ring, which nothing refills.
#pragma once
#include "saved_slices.cuh"
#include "tile_slices.cuh"

constexpr int held_slices = GEMM_HELD_SLICES;

class StagedOutput {
 public:
  INLINE StagedOutput(const Arguments& arguments, Consumer consumer) : arguments(arguments), consumer(consumer) {}

  // With no buffers, waits until every consumer has read the stages that this one's slices will take. Those that
  // finish first take the oldest, and so seldom wait. None takes the last, whose wgmmas may still be running.
  INLINE void make_room(Ring<stages> position) {
    if constexpr (staging_buffers == 0) {
      spent = position;
      const Ring<stages> newest = stage_for(slices - 1);  // stages are released in order
      newest.empty().wait(newest.lap_parity ^ 1);
    }
  }

  // Rounds a finished tile, writes its first slices and holds the rest. The tile before must have been flushed.
  INLINE void take(Sums& sums, const Tile& finished) {
    tile = finished;
    if constexpr (scales_first) scale(sums);
    if constexpr (loads_saved) {
      Unheld unheld;
      round_gradients(sums, unheld);
      write_unheld<0, slices>(unheld);
    } else {
      for_each_index<0, places>([&]<int place>() {
        Unheld unheld;
        round<place>(sums, unheld);
        write_unheld<place * outputs, (place + 1) * outputs>(unheld);
      });
    }
    next = first_held;
    // Consumers write in different steps, so that one of them always has wgmmas to issue.
    countdown = 1 + (consumer.index + (first_held > 0)) * arguments.slice_steps / consumers;
  }

  // Called in every step, and writes in one of every `slice_steps`.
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
      clear(words);  // which tells the compiler that the registers are free
    });
    next = slices;
  }

  // Shared memory must outlast the stores that read it.
  INLINE void close() {
    flush();
    if (store_path == Store::tma && is_issuer()) ptx::wait_for_store_reads<0>();
  }

 private:
  static_assert(staging_offset + consumers * staging_buffers * slice_bytes <= barriers_offset);
  static constexpr int stage_slices = stage_bytes / slice_bytes;
  static_assert(store_path == Store::direct || staging_buffers > 0 ||
                (!persistent && consumers * slices <= (stages - 1) * stage_slices));
  // Whether alpha is applied to all the sums before any is rounded, by `scale`.
  static constexpr bool scales_first = Epilogue::is_plain && output_bytes == 2;
  static constexpr int first_held = slices - held_slices;
  // Slices that are rounded and not yet written: those of one place, or with saved slices to load, all of them.
  static constexpr int unheld_slices = loads_saved ? larger(first_held, 1) : outputs;
  using Unheld = SliceWords[unheld_slices];

  const Arguments& arguments;
  const Consumer consumer;
  Tile tile;  // the one that is being written
  SliceWords held[held_slices ? held_slices : 1];
  int next = slices, countdown = 0;  // the slice to write next, and the steps until then
  int buffer = 0;                    // the staging buffer to use next
  Ring<stages> spent{};              // with no buffers, the oldest stage
  SavedSlices saved;

  INLINE bool is_issuer() const { return consumer.warp == 0 && ptx::elect(); }

  // The tensor cores wait while a tile is rounded, and at alpha = 1 this branch halves that time.
  INLINE void scale(Sums& sums) const {
    if (const float alpha = arguments.epilogue.alpha; alpha != 1.0f)
      for_each_sum(sums, [&](Sum& sum) { sum *= alpha; });
  }

  INLINE static void clear(SliceWords& words) {
#pragma unroll
    for (u32& word : words) word = 0;
  }

  template <int index> INLINE SliceWords& words_of(Unheld& unheld) {
    if constexpr (index < first_held) {
      return unheld[index % unheld_slices];
    } else {
      return held[index - first_held];
    }
  }

  template <int first, int end> INLINE void write_unheld(Unheld& unheld) {
    for_each_index<first, smaller(end, first_held)>([&]<int index>() { write<index>(words_of<index>(unheld)); });
  }

  // Every output of a place at once, since they share most of their work. `saved` is as for `Slice::round_gradient`.
  template <int place, class... Saved> INLINE void round(const Sums& sums, Unheld& unheld, const Saved&... saved) {
    using Own = SliceAt<place>;
    // A slice beyond D is never stored. The branch also keeps ptxas from starting every slice's loads before it
    // uses any, which spills.
    if (Epilogue::has_terms && tile.column + Own::first_group * group_columns >= arguments.epilogue.n) {
      // Words that are left undefined keep their registers for the whole kernel, and here they would be many.
      if constexpr (outputs > 1) {
        for_each_index<place * outputs, (place + 1) * outputs>([&]<int index>() { clear(words_of<index>(unheld)); });
      }
      return;
    }
    const Epilogue epilogue = tile.epilogue(arguments, consumer.row(Own::strip), consumer.column(Own::first_group));
    const Sum* const own = &sums[Own::strip][4 * Own::first_group];
    for_each_index<0, outputs>([&]<int output>() {
      SliceWords& words = words_of<place * outputs + output>(unheld);
      if constexpr (loads_saved) {
        Own::template round_gradient<output>(epilogue, own, saved..., words);
      } else {
        Own::template round<!scales_first, output, to_up>(epilogue, own, words);
      }
    });
  }

  // The buffers bring in the saved slices, so nothing is written until the last is in registers.
  INLINE void round_gradients(const Sums& sums, Unheld& unheld) {
    if constexpr (grouped) SavedSlices::hand_back(consumer);  // threads may still be copying out a slice that overhangs
    if (is_issuer()) {
      ptx::wait_for_store_reads<0>();
      SavedSlices::request<0>(arguments, tile, consumer);
    }
    for_each_index<0, places>([&]<int place>() {
      SavedSlices::Words words;
      saved.read<place>(consumer, words);
      if constexpr (place + 1 < places) {
        if (is_issuer()) SavedSlices::request<place + 1>(arguments, tile, consumer);
      }
      round<place>(sums, unheld, words.z, words.up);
    });
  }

  INLINE SharedAddress next_buffer() {
    const int own = first_buffer(consumer) + buffer;
    buffer = buffer + 1 == staging_buffers ? 0 : buffer + 1;
    return staging_buffer(own);
  }

  // With no buffers, the slices of all the consumers lie one after another in the ring, from `spent` on.
  INLINE int number_of(int slice) const { return consumer.index * slices + slice; }

  INLINE Ring<stages> stage_for(int slice) const {
    const int stage = spent.stage + number_of(slice) / stage_slices;
    const bool wraps = stage >= stages;
    return {spent.barriers, wraps ? stage - stages : stage, spent.lap_parity ^ wraps};
  }

  INLINE SharedAddress room_in_ring(int slice) const {
    return stage_address(stage_for(slice).stage) + number_of(slice) % stage_slices * slice_bytes;
  }

  template <int index> INLINE void write(const SliceWords& words) {
    using Own = SliceAt<index / outputs>;
    constexpr int output = index % outputs;
    constexpr bool by_tma = store_path == Store::tma;
    const SharedAddress staging = staging_buffers == 0 ? room_in_ring(index) : next_buffer();
    const int row = tile.row + consumer.first_row(Own::strip), column = tile.column + Own::first_group * group_columns;
    const BoxOrigin origin = Own::origin(tile, consumer);
    // TMA clips at the edge of D, and would run on into the next expert's tokens.
    const bool overhangs = grouped && (tokens_along_n ? column + Own::columns : row + slice_rows) > tile.end_token;

    // At the barrier, this slice is staged, and the next slice's buffer has been emptied. A lone buffer
    // needs a barrier for each.
    if constexpr (staging_buffers == 1) {
      if (by_tma && is_issuer()) ptx::wait_for_store_reads<0>();
      consumer.sync();
    }
    Own::stage(words, staging, consumer.warp);
    if constexpr (by_tma) ptx::fence_shared_for_async();
    if constexpr (by_tma && staging_buffers > 1) {
      if (is_issuer()) ptx::wait_for_store_reads<staging_buffers - 2>();
    }
    consumer.sync();
    if (!by_tma || overhangs) {
      const EpilogueArguments& epilogue = arguments.epilogue;
      Own::copy_out(output_of(epilogue, output), tile.extent(epilogue), staging, origin, consumer.thread());
    }
    if (by_tma && is_issuer()) {
      if (!overhangs) Own::store(arguments.sliced[output], staging, origin);
      ptx::commit_stores();
    }
  }
};
