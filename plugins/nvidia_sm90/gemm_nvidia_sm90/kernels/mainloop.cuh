// The consumers' loop over K.
#pragma once
#include "block_scales.cuh"
#include "jobs.cuh"
#include "wgmma.cuh"
#if GEMM_PACKED
#include "packed_step.cuh"
#elif GEMM_LIMBS > 1
#include "limb_loop.cuh"
#endif

// Each consumer warp releases a stage to every block that loads a share of it.
constexpr int releases_per_stage = consumers * warpgroup_warps * (cluster_m + cluster_n - 1);

class Mainloop {
 public:
  const Consumer consumer;

  INLINE Mainloop(const Arguments& arguments, Ring<stages> ring, Consumer consumer, Rank rank)
      : consumer(consumer),
        ring(ring),
        a(shared_base(), consumer.first_row(0)),
        b(shared_base(), 0),
        lead_steps(arguments.lead_steps),
        signals((rank.sharing_a() | rank.sharing_b()) >> ptx::lane() & 1) {}

  // Runs every step of a job, and may leave the last in flight. `meanwhile` is called in each, under its wgmmas.
  template <class Meanwhile>
  INLINE void start_tile(Sums& sums, const Arguments& arguments, Rank rank, u32 job, Meanwhile meanwhile) {
    const int steps = Range(arguments, rank, job).steps;
#if GEMM_PACKED
    packed.start_job(sums, arguments, rank, job);
#endif
#if GEMM_LIMBS > 1
    LimbLoop(a, b).multiply(sums, ring, ptx::uniform(steps), [&](ptx::Mbarrier empty) { release(empty); }, meanwhile);
    repair(sums, arguments, consumer, rank, job);
#else
    if constexpr (promoted) {
      multiply_promoted(sums, ptx::uniform(steps), meanwhile);
    } else {
      multiply_pipelined(sums, ptx::uniform(steps), meanwhile);
    }
#endif
  }

  INLINE void finish_tile(Sums& sums) const {
    if constexpr (!promoted) {
      ptx::wgmma_wait<0>();
      release(previous);
#pragma unroll
      for (Strip& strip : sums) ptx::pin(strip);
    }
#if GEMM_PACKED
    packed.finish_tile(sums);
#endif
  }

  // The next stage to read, which is also the one that was read longest ago.
  INLINE Ring<stages> position() const { return ring; }

 private:
  Ring<stages> ring;
  const Descriptor<PanelA> a;
  const Descriptor<PanelB> b;
  const int lead_steps;
  const bool signals;        // whether this lane is the one that signals the block whose rank is its number
  ptx::Mbarrier previous{};  // the empty barrier of the stage whose wgmmas are in flight
#if GEMM_PACKED
  PackedStep packed{consumer};
#endif

  // One step's wgmmas stay in flight while the next step's are issued, so a stage is released one step late.
  //
  // With `lead` steps left, each consumer gives way to the one before it. So they finish one after another,
  // and each rounds its sums while another keeps the tensor cores busy.
  template <class Meanwhile> INLINE void multiply_pipelined(Sums& sums, int steps, Meanwhile meanwhile) {
    // In a tile no longer than the ring, a consumer could pass its turn twice before the next took it.
    const int lead = steps > stages ? lead_steps : 0;
    // These count the steps that are left, so 1 is the last step and 0 is never.
    const int give_way_at = consumer.index > 0 ? lead : 0;
    const int pass_turn_at = consumer.index < consumers - 1 && lead > 0 ? 1 : 0;
    // The first wgmma overwrites the sums. But before 12.9, ptxas serialises all wgmmas if they start undefined.
    // And it never lends out the registers of undefined sums, which a gate's gradient needs for its results.
    if constexpr (loads_saved || (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9)) clear(sums);
    int left = steps;
#pragma unroll 1
    do {
      if (consumers > teams && left == give_way_at) ptx::sync_named(turn_barrier + consumer.index - 1, 2 * warpgroup_threads);
      ring.wait_until_full();
#if GEMM_PACKED
      packed.issue(sums, b, ring.stage, left < steps, [&] { if (left < steps) release(previous); });
#else
      if constexpr (has_copies) ptx::fence_shared_for_async();
      ptx::wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < slabs; ++slab) {
#pragma unroll
        for (int strip = 0; strip < strips; ++strip) {
          issue(sums[strip], ring.stage, slab, strip, left < steps || slab > 0);
        }
      }
#endif
      ptx::wgmma_commit();
      if (consumers > teams && left == pass_turn_at) ptx::arrive_named(turn_barrier + consumer.index, 2 * warpgroup_threads);
      ptx::wgmma_wait<1>();
      if (!GEMM_PACKED && left < steps) release(previous);
      previous = ring.empty();
      meanwhile();
      ring.advance();
    } while (--left > 0);
  }

  // The tensor cores keep only about 14 bits of an FP8 sum. So each slab is summed afresh, and then added in
  // fp32. While one consumer adds, another keeps the tensor cores busy, so the additions must be all that
  // stands between two rounds of wgmmas: even the wait for the next stage comes before them.
  //
  // ptxas would wait for a round's scales between its first two wgmmas. So where they are few, each step's are
  // read during the step before.
  template <class Meanwhile> INLINE void multiply_promoted(Sums& sums, int steps, Meanwhile meanwhile) {
    constexpr bool reads_ahead = GEMM_READS_SCALES_AHEAD;
    StepScales ahead;
    const auto await_stage = [&] {
      ring.wait_until_full();
      if constexpr (has_copies) ptx::fence_shared_for_async();
      if constexpr (reads_ahead) ahead.read(ring.stage, consumer);
    };
    clear(sums);
    await_stage();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const Ring<stages> current = ring;
      StepScales scales;
      if constexpr (reads_ahead) scales = ahead;
      for_each_index<0, rounds>([&]<int round>() {  // before 12.8, NVRTC may not unroll a loop here
        constexpr bool is_last = round == rounds - 1;
        Strip partial;
        ptx::wgmma_fence();
        issue(partial, current.stage, round / strips, round % strips, false);
        ptx::wgmma_commit();
        if (round == 0) meanwhile();
        if constexpr (!reads_ahead) scales.of[round].read(current.stage, round, consumer);
        if (is_last) ring.advance();
        if (is_last && left > 1) await_stage();
        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (is_last) release(current.empty());
        scales.of[round].add(sums[round % strips], partial);
      });
    }
  }

  // One strip of A times B, over one slab.
  INLINE void issue(Strip& sums, int stage, int slab, int strip, bool accumulate) const {
#if !GEMM_PACKED
#pragma unroll
    for (int k_step = 0; k_step < swizzle_bytes / mma_k_bytes; ++k_step) {
      ptx::wgmma(sums, a.at(stage, slab, strip * mma_rows, k_step), b.at(stage, slab, 0, k_step),
                 accumulate || k_step > 0);
    }
#endif
  }

  // One lane arrives for its warp, and so must follow the other lanes' reads of the stage's scales.
  INLINE void release(ptx::Mbarrier empty) const {
    if constexpr (ScalesA::present || ScalesB::present) __syncwarp();
    if constexpr (cluster_m * cluster_n > 1) {
      if (signals) empty.arrive_in_block(ptx::lane());
    } else {
      if (ptx::lane() == 0) empty.arrive();
    }
  }
};
