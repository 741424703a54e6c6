// Adding up a tile whose pieces of K were multiplied by different clusters. Nobody waits: a consumer leaves its
// sums in scratch memory and counts itself in, and whichever comes last adds them all, in the order of K.
//
// Scratch memory starts with any contents, and clearing it would cost a launch. So a count is stored as an offset
// from a random 64-bit token, anything else reads as zero, and the last consumer wipes it.
#pragma once
#include "jobs.cuh"
#include "ptx/counters.cuh"
#include "sums.cuh"

// The functions that take the sums are templates, so that a kernel without Stream-K spends no time compiling them.
class PieceSum {
 public:
  INLINE PieceSum(const LastWave& wave, Consumer consumer, Rank rank, u32 job)
      : wave(wave),
        consumer(consumer),
        piece(wave.piece(job).number),
        slot((wave.piece(job).tile * cluster_blocks + rank.index()) * consumers + consumer.index) {}

  // Whether the other pieces have all been left already, which spares this one a trip through memory.
  INLINE bool is_last() const {
    return any(is_counter() && arrivals(ptx::load_acquire(count())) == wave.pieces - 1);
  }

  // True if `sums` now hold the whole tile's, and false if they were left for another piece. D ends `rows` and
  // `columns` from the tile's corner.
  INLINE bool finish(auto& sums, bool is_last, int rows, int columns) const {
    // The first two pieces can be added in either order, so they may stay in their registers.
    const bool stays = piece < 2;
    if (!is_last || !stays) store(sums, rows, columns);
    if (!is_last && !arrive()) return false;
    if (is_counter()) *count() = 0;
    for_each_sum(sums, [&](Sum& sum) { sum = stays ? sum : 0; });
#pragma unroll 1
    for (int other = 0; other < wave.pieces; ++other) {
      if (other != piece || !stays) add(sums, other);
    }
    return true;
  }

 private:
  const LastWave& wave;
  const Consumer consumer;
  const int piece, slot;

  INLINE u64* count() const { return wave.counts + slot; }
  INLINE bool is_counter() const { return consumer.thread() == 0; }
  INLINE int arrivals(u64 word) const { return word - wave.token < u64(wave.pieces) ? word - wave.token : 0; }

  // Unless ptxas knows that a warp agrees on this, it may take the whole mainloop off the uniform registers.
  INLINE bool any(bool vote) const {
    return ptx::uniform(ptx::sync_named_any(own_barrier + consumer.index, warpgroup_threads, vote));
  }

  INLINE bool arrive() const {
    u64 found = is_counter() ? *static_cast<volatile u64*>(count()) : 0;
    consumer.sync();
    if (is_counter()) {
      u64 expected;
      do {
        expected = found;
        found = ptx::compare_and_swap(count(), expected, wave.token + arrivals(expected) + 1);
      } while (found != expected);
    }
    return any(is_counter() && arrivals(found) == wave.pieces - 1);
  }

  // The place of this thread's first quad. Each next one is a warpgroup further on.
  INLINE uint4* quads_of(int number) const {
    return wave.partials + (slot * wave.pieces + number) * quads * warpgroup_threads + consumer.thread();
  }

  // Sums beyond the edge of D come from whatever shared memory held. They are stored as zeros, so that it does not leak.
  INLINE void store(const auto& sums, int rows, int columns) const {
    uint4* const to = quads_of(piece);
    const int rows_left = rows - consumer.row(0), columns_left = columns - consumer.column(0);
    for_each_index<0, quads>([&]<int quad>() {
      Sum four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int down = quad / groups * mma_rows + i / 2 * 8, right = quad % half_groups * group_columns + i % 2;
        four[i] = down < rows_left && right < columns_left ? quad_of(sums, quad)[i] : 0;
      }
      __stcg(to + quad * warpgroup_threads, as_bits(four));
    });
  }

  INLINE void add(auto& sums, int number) const {
    const uint4* const from = quads_of(number);
    for_each_index<0, quads>(
        [&]<int quad>() { add_bits(quad_of(sums, quad), __ldcg(from + quad * warpgroup_threads)); });
  }
};

// All that a consumer sees of Stream-K. Without it, or for a job that is a whole tile, this does nothing.
class Pieces {
 public:
  // It looks for the other pieces now, while the job's last wgmmas run.
  INLINE Pieces(const Arguments& arguments, Consumer consumer, Rank rank, u32 job)
      : d(arguments.epilogue),
        sum(arguments.last_wave, consumer, rank, job),
        is_piece(stream_k && arguments.last_wave.is_piece(job)),
        is_last(is_piece && sum.is_last()) {}

  // Whether `sums` now cover all of K, so that the tile is this consumer's to write.
  INLINE bool complete(auto& sums, const Tile& tile) const {
    const int rows = d.m - tile.row, columns = d.n - tile.column;
    if constexpr (stream_k) return !is_piece || sum.finish(sums, is_last, rows, columns);
    return true;
  }

 private:
  const EpilogueArguments& d;
  const PieceSum sum;
  const bool is_piece, is_last;
};
