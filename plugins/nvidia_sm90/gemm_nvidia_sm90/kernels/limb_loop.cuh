// The consumers' loop over K for true fp32, which arrives as the limbs of `limbs.cuh`.
#pragma once
#include "jobs.cuh"
#include "repair.cuh"
#include "wgmma.cuh"

class LimbLoop {
 public:
  INLINE LimbLoop(const Descriptor<PanelA>& a, const Descriptor<PanelB>& b) : a(a), b(b) {}

  // As with FP8, one consumer adds up a run while another multiplies. `meanwhile` is called once in each step.
  template <class Release, class Meanwhile>
  INLINE void multiply(Sums& sums, Ring<stages>& ring, int stages_left, Release release, Meanwhile meanwhile) {
    const auto take_stage = [&] {
      const Ring<stages> taken = ring;
      ring.wait_until_full();
      ring.advance();
      return taken;
    };
    clear(sums);
#pragma unroll 1
    do {
      const Ring<stages> first = take_stage(), middle = take_stage();
      Ring<stages> last;
      add_run<0>(sums, {first.stage, middle.stage}, [&] { meanwhile(), last = take_stage(); }, [&] { release(first.empty()); });
      add_run<1>(sums, {middle.stage, last.stage}, [] {}, [&] { release(middle.empty()), release(last.empty()); });
    } while ((stages_left -= limb_count) > 0);
  }

 private:
  const Descriptor<PanelA>& a;
  const Descriptor<PanelB>& b;
  Strip partial = {};  // a run's sums. Left undefined, they would keep their registers beyond the loop

  // `under_last` is called while the last strip's wgmmas run, and `when_read` as soon as they have ended.
  template <int run, class UnderLast, class WhenRead>
  INLINE void add_run(Sums& sums, const int (&in_stages)[2], UnderLast under_last, WhenRead when_read) {
    for_each_index<0, strips>([&]<int strip>() {
      ptx::wgmma_fence();
      for_each_limb_mma<run>([&](LimbPlace in_a, LimbPlace in_b, bool accumulate) {
        ptx::wgmma(partial, a.at(in_stages[in_a.stage], 0, strip * mma_rows, in_a.k_step),
                   b.at(in_stages[in_b.stage], 0, 0, in_b.k_step), accumulate);
      });
      ptx::wgmma_commit();
      if constexpr (strip == strips - 1) under_last();
      ptx::wgmma_wait<0>();
      ptx::pin(partial);
      if constexpr (strip == strips - 1) when_read();
#pragma unroll
      for (int i = 0; i < 4 * groups; ++i) sums[strip][i] = fmaf(partial[i], limb_product_scale, sums[strip][i]);
    });
  }
};

// Each warp mends its own rows, over the job's range of K. Whatever follows cannot tell such a sum from another.
INLINE void repair(Sums& sums, const Arguments& arguments, Consumer consumer, Rank rank, u32 job) {
  const Tile tile(arguments, rank, job);
  Repair<strips, groups, mma_rows>{arguments.originals, tile.batch, tile.row + consumer.row(0, 0), tile.column,
                                   arguments.epilogue.m, arguments.epilogue.n,
                                   arguments.originals.terms_in(Range(arguments, rank, job))}.mend(sums);
}
