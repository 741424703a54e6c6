// A ring of shared-memory stages between a producer and its consumers.
//
//   full[s]   ends a phase when stage s has been loaded.   The producer arms it; the consumers wait.
//   empty[s]  ends a phase when stage s has been read.     The consumers arrive; the producer waits.
#pragma once
#include "ptx/mbarrier.cuh"

// One side's position. Each side has its own copy, and both visit the same stages in the same order.
template <int stages> struct Ring {
  static constexpr int barrier_bytes = 2 * stages * ptx::Mbarrier::bytes;

  SharedAddress barriers;
  int stage = 0;
  u32 lap_parity = 0;

  INLINE ptx::Mbarrier full() const { return {barriers + stage * ptx::Mbarrier::bytes}; }
  INLINE ptx::Mbarrier empty() const { return {barriers + (stages + stage) * ptx::Mbarrier::bytes}; }

  INLINE void init(int releases, int producers = 1) const {
#pragma unroll
    for (int index = 0; index < stages; ++index) {
      Ring{barriers, index}.full().init(producers);
      Ring{barriers, index}.empty().init(releases);
    }
  }

  INLINE void wait_until_full() const { full().wait(lap_parity); }
  INLINE void wait_until_full_bounded() const { full().wait_bounded(lap_parity); }

  // For the release of the lap before. On the first lap there is none, and this passes at once.
  INLINE void wait_until_empty() const { empty().wait_bounded(lap_parity ^ 1); }

  // The producer's last lap, which loads nothing. It keeps the block alive until no peer will arrive on its
  // barriers again, and it traps if a consumer is stuck.
  INLINE void drain() {
#pragma unroll 1
    for (int count = 0; count < stages; ++count, advance()) wait_until_empty();
  }

  INLINE void advance() {
    if (++stage == stages) {
      stage = 0;
      lap_parity ^= 1;
    }
  }
};
