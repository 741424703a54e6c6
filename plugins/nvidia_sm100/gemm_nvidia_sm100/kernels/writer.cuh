// The writers: four warps, with 32 rows each, which move a finished accumulator to D in slices of 128 bytes.
// Each slice goes from tensor memory to registers, through the epilogue, to one of two staging buffers, and out.
#pragma once
#include "atoms.cuh"
#include "promotion.cuh"
#include "repair.cuh"
#include "split_sum.cuh"

class Writer {
 public:
  INLINE Writer(const Arguments& arguments, Rank rank, int warp, TensorAddress first_accumulator)
      : arguments(arguments), warp(warp), accumulators(rank, warp, first_accumulator), split_sum(rank) {}

  INLINE void write_tile(const Tile& tile) {
    constexpr int slice_columns = slice_groups * group_columns;
    constexpr int last = (tile_columns - 1) / slice_columns * slice_columns;
    const MatrixScales scales(arguments, tile);
    if constexpr (promoted || limbs > 1) {
      promoter.sum_tile(tile, accumulators);
    } else {
      accumulators.wait_until_full();
    }
#pragma unroll 1
    for (int column = 0; column < last; column += slice_columns)
      write_slice<slice_groups, false>(tile, column, scales);
    write_slice<(tile_columns - last) / group_columns, true>(tile, last, scales);
    if constexpr (split > 1) split_sum.sum_and_write(arguments.epilogue, tile, warp);
  }

  // Zeroes one block's share of the rows that are in no group. That block may be one whose job this one has taken.
  INLINE void clear_unused_tokens(u32 block) const {
    if constexpr (grouped) {
      arguments.experts.clear_unused_tokens(arguments.epilogue, i64(block) * writer_warps + warp,
                                            i64(gridDim.x) * writer_warps);
      __syncwarp();
    }
  }

  // Shared memory must outlast the stores that read it.
  INLINE void close() const {
    if (store_path == Store::tma && is_issuer()) ptx::wait_for_store_reads<0>();
  }

 private:
  static constexpr int bands = 2;  // of `warp_rows` each, in a warp's rows
  static constexpr int boxes = tile_m / slice_rows, box_bands = slice_rows / warp_rows;

  const Arguments& arguments;
  const int warp;
  Accumulators accumulators;
  Promoter promoter;
  const SplitSum split_sum;
  int buffer = 0;

  INLINE bool is_issuer() const { return warp == 0 && ptx::elect(); }

  template <int groups, bool is_last> INLINE void write_slice(const Tile& tile, int column, const MatrixScales& scales) {
    constexpr int to_up = (halves - 1) * 4 * groups;
    Sum sums[bands][halves * 4 * groups];
    const TensorAddress first = accumulators.rows() + column;
    for_each_index<0, bands * halves>([&]<int index>() {
      constexpr int band = index / halves, half = index % halves;
      ptx::load_tensor_memory<groups>(reinterpret_cast<u32*>(sums[band] + half * to_up),
                                      first + half * tile_columns + band * warp_rows * tensor_lane);
    });
    ptx::wait_for_tensor_loads();
    // At once, so that the next tile's MMAs need not wait for this one's stores.
    if constexpr (is_last) accumulators.release();
    for_each_index<0, bands>([&]<int band>() { scales.apply(sums[band]); });
    if constexpr (limbs > 1) {
      Repair<bands, groups, warp_rows>{arguments.originals, tile.batch, tile.row + bands * warp * warp_rows,
                                       tile.column + column, arguments.epilogue.m, arguments.epilogue.n,
                                       arguments.originals.terms_in(tile.range)}.mend(sums);
    }

    if constexpr (split > 1) {
      for_each_index<0, bands * halves * groups>([&]<int index>() {
        constexpr int band = index / (halves * groups), half = index / groups % halves, group = index % groups;
        split_sum.send(sums[band] + half * to_up + 4 * group, half, (bands * warp + band) * warp_rows,
                       column + group * group_columns);
      });
    } else if (tile.row < tile.extent(arguments.epilogue).m && tile.column + column < arguments.epilogue.n) {
      finish_slice<groups>(tile, column, sums);
    }
  }

  template <int groups>
  INLINE void finish_slice(const Tile& tile, int column, const Sum (&sums)[bands][halves * 4 * groups]) {
    constexpr int to_up = (halves - 1) * 4 * groups;
    // A direct store writes every output at once.
    for_each_index<0, store_path == Store::direct ? 1 : outputs>([&]<int output>() {
      const SharedAddress staging = shared_base() + staging_offset + buffer * buffer_bytes;
      for_each_index<0, bands>([&]<int band>() {
        // Or ptxas loads both bands' terms at once, and spills them.
        if constexpr (band > 0 && Epilogue::has_terms) __syncwarp();
        const int index = bands * warp + band;
        const Epilogue epilogue(arguments.epilogue, tile.batch, tile.row + index * warp_rows + ptx::lane() / 4,
                                tile.column + column + ptx::lane() % 4 * 2, tile.extent(arguments.epilogue));
        if constexpr (store_path == Store::direct) {
          for_each_index<0, 2 * groups>([&]<int pair>() {
            const Sum* const two = sums[band] + 2 * pair;
            epilogue.write(sums_of(two[0], two[to_up]), sums_of(two[1], two[to_up + 1]), pair % 2 * 8,
                           pair / 2 * group_columns);
          });
        } else {
          SliceWords words;
          Slice<groups>::template round<true, output, to_up>(epilogue, sums[band], words);
          Slice<groups>::stage(words, staging + index / box_bands * slice_bytes, index % box_bands);
        }
      });
      if constexpr (store_path != Store::direct) send<Slice<groups>, output>(tile, column, staging);
    });
  }

  // At the barrier, this slice is staged, and the other buffer has been emptied.
  template <class Own, int output> INLINE void send(const Tile& tile, int column, SharedAddress staging) {
    if constexpr (store_path == Store::tma) {
      ptx::fence_shared_for_async();
      if (is_issuer()) ptx::wait_for_store_reads<0>();
    }
    ptx::sync_named(writers_barrier, warpgroup_threads);
    const auto origin = [&](int box) {
      const int matrix[2] = {grouped ? 0 : tile.batch[0], tile.batch[1]};  // experts share one D
      return slice_origin(tile.row + box * slice_rows, tile.column + column, matrix);
    };
    // TMA clips at the edge of D, and would run on into the next expert's tokens.
    if (store_path == Store::vector || (grouped && tile.row + tile_m > tile.end_token)) {
      const EpilogueArguments& epilogue = arguments.epilogue;
      for (int box = 0; box < boxes; ++box) {
        Own::copy_out(output_of(epilogue, output), tile.extent(epilogue), staging + box * slice_bytes, origin(box),
                      threadIdx.x);
      }
    } else if (is_issuer()) {
      for (int box = 0; box < boxes; ++box) Own::store(arguments.d[output], staging + box * slice_bytes, origin(box));
      ptx::commit_stores();
    }
    buffer ^= 1;
  }
};
