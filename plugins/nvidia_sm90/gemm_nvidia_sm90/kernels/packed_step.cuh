// One step of a consumer whose A is packed weights. It converts them in registers, from where wgmma takes them.
//
// A step is an even number of rounds, which take two sets of registers in turn: one round is converted while the wgmmas
// of the round before are running. For a gate, each half of the weights has its own wgmmas, into its half of the sums.
#pragma once
#include "fragments.cuh"
#include "jobs.cuh"
#include "packed_share.cuh"
#include "wgmma.cuh"

class PackedStep {
 public:
  INLINE explicit PackedStep(Consumer consumer) : consumer(consumer) {}

  INLINE void start_job(Sums& sums, const Arguments& arguments, Rank rank, u32 job) {
    if constexpr (Factors::present) clear(sums);  // undefined sums keep their registers, and scaled ones would need more
    if constexpr (block_rows > 1) tile_row = Tile(arguments, rank, job).row;
    if constexpr (halves == 2) up_row = arguments.a.half[halves - 1].first_row;
  }

  // Leaves the last round uncommitted. `step_before_ended` is called once the wgmmas of that step have ended.
  template <class Ended>
  INLINE void issue(Sums& sums, const Descriptor<PanelB>& b, int stage, bool accumulate, Ended step_before_ended) {
    const int first_slab = consumer.team * own_slabs;
    PackedRows<own_slabs> rows[sides];
    for_each_index<0, sides>([&]<int side>() {
      constexpr int half = side % halves;
      const int down = consumer.first_row(side / halves);
      const SharedAddress piece = stage_address(stage) + pieces_offset + Piece::offset_of(down, half);
      rows[side].read(piece, {half * up_row + tile_row + down, consumer.warp, half && up_is_shifted}, first_slab);
      if constexpr (side < halves) factors[half].read(piece);
    });
    __syncwarp();  // one lane releases the stage for all; in `release`, this would make ptxas serialise the wgmmas
    for_each_index<0, rounds>([&]<int round>() {
      constexpr int side = round % sides, first = round / sides * round_fragments;
      Fragment fragments[round_fragments];
      rows[side].template convert<first>(fragments);
      for_each_index<0, round_fragments>([&]<int at>() { ptx::pin(fragments[at]); });
      ptx::wgmma_fence();
      for_each_index<first, first + round_fragments>([&]<int at>() {
        ptx::wgmma(sums_of_side(sums, side), fragments[at - first],
                   b.at(stage, first_slab + at / slab_fragments, 0, at % slab_fragments), accumulate || at > 0);
      });
      if constexpr (round < rounds - 1) {
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
      }
      if constexpr (round == 0) step_before_ended();
    });
  }

  INLINE void finish_tile(Sums& sums) const {
    for_each_index<0, sides>([&]<int side>() {
      factors[side % halves].template apply<4 * half_groups>(sums_of_side(sums, side));
    });
  }

 private:
  static constexpr int sides = strips * halves;  // each has its own weights and its own sums
  static constexpr int own_slabs = slabs / teams;
  static constexpr int round_fragments = sides * own_slabs > 1 ? slab_fragments : slab_fragments / 2;
  static constexpr int rounds = sides * own_slabs * slab_fragments / round_fragments;

  const Consumer consumer;
  int tile_row = 0, up_row = 0;  // only where the weights' places depend on them
  Factors factors[halves];

  INLINE static Sum* sums_of_side(Sums& sums, int side) { return &sums[side / halves][side % halves * to_up]; }
};
