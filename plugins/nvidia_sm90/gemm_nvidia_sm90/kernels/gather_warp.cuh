// Warps that copy A into the ring in the producer's place, taking each row of the tile by its index. TMA cannot do that.
//
// Eight lanes copy a row's 128 bytes, and swizzle them as TMA would. Rows beyond the expert's tokens are left as they
// are, since they only reach sums that are not written. `gather.py` fills in the argument.
#pragma once
#include "jobs.cuh"
#include "ptx/copies.cuh"

class GatherWarp {
 public:
  INLINE GatherWarp(const Arguments& arguments, Ring<stages> ring, int index)
      : arguments(arguments), gather(arguments.gather), ring(ring), first_row(index * own_rows) {}

  INLINE void run(Rank rank) {
    ptx::wait_for_previous_grid();
    for_each_job(arguments, [&](u32 job) { copy_tile(Tile(arguments, rank, job)); });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  // A warp's rows come in bundles of 32, so that each lane holds one index of each bundle.
  static constexpr int own_rows = tile_m / larger(gather_warps, 1), bundles = own_rows / warp_threads;
  static constexpr int row_threads = swizzle_bytes / vector_bytes, rows_at_once = warp_threads / row_threads;
  static_assert(gather_warps == 0 || (PanelA::k_major && cluster_n == 1 && !tokens_along_n && own_rows % warp_threads == 0));

  const Arguments& arguments;
  const Gather& gather;
  Ring<stages> ring;
  const int first_row;

  // In a turn, the warp copies four rows. Of a row's eight lanes, lane t holds the index for turn t of each bundle.
  INLINE void copy_tile(const Tile& tile) {
    const int own_row = first_row + ptx::lane() / row_threads, own_byte = ptx::lane() % row_threads * vector_bytes;
    const int rows_left = tile.end_token - tile.row - own_row;
    u32 sources[bundles];
    for_each_index<0, bundles>([&]<int bundle>() {
      const int down = bundle * warp_threads + ptx::lane() % row_threads * rows_at_once;
      const int index = down < rows_left ? gather.indices[(tile.row + own_row + down) * gather.index_stride] : 0;
      sources[bundle] = min(max(index, 0), gather.last_source);
    });

    int byte = 0;  // of a row of A
#pragma unroll 1
    for (int left = arguments.ranges.steps; left > 0; --left, ring.advance()) {
      ring.empty().wait(ring.lap_parity ^ 1);  // with no time limit, since the producer's wait here has one
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab, byte += swizzle_bytes) {
        const SharedAddress panel = stage_address(ring.stage) + slab * slab_bytes + PanelA::offset;
        const SharedAddress to = panel + swizzled(own_row * swizzle_bytes + own_byte, swizzle_bytes);
        if (byte + swizzle_bytes <= gather.row_bytes) {
          const auto copy = [](SharedAddress to, const u8* from) { ptx::copy_async<vector_bytes>(to, from); };
          copy_slab(to, byte + own_byte, sources, rows_left, copy);
        } else {  // beyond K, it copies zeros
          const int size = min(max(gather.row_bytes - byte - own_byte, 0), vector_bytes);
          const auto copy = [=](SharedAddress to, const u8* from) { ptx::copy_async<vector_bytes>(to, from, size); };
          copy_slab(to, size ? byte + own_byte : 0, sources, rows_left, copy);
        }
      }
      ptx::arrive_when_copied(ring.full());
    }
  }

  // A warp has 16 copies to start in a 128-row step, so each must be a few instructions that wait for no other's.
  template <class Copy>
  INLINE void copy_slab(SharedAddress to, int byte, const u32 (&sources)[bundles], int rows_left, Copy copy) const {
    constexpr int turn_bytes = rows_at_once * swizzle_bytes;
    // Four rows down, the swizzle exchanges the halves of a row. Eight rows down, it repeats.
    const SharedAddress first[] = {to, to ^ swizzle_bytes / 2};
    i64 from = i64(gather.a + byte);
    hide_from_compiler(from);
    for_each_index<0, bundles>([&]<int bundle>() {
      u32 own[row_threads];
      for_each_index<0, row_threads>([&]<int turn>() { own[turn] = __shfl_sync(~0u, sources[bundle], turn, row_threads); });
      for_each_index<0, row_threads>([&]<int turn>() {
        constexpr int turns_before = bundle * row_threads + turn;
        const u8* const source = reinterpret_cast<const u8*>(from + u64(own[turn]) * gather.pitch_bytes);
        if (turns_before * rows_at_once < rows_left) copy(first[turn % 2] + turns_before * turn_bytes, source);
      });
    });
  }
};
