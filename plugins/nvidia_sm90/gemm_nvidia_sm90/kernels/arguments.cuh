// What a launch is given. `launches.py` fills it in.
#pragma once
#include "k_ranges.cuh"
#include "last_wave.cuh"
#include "limbs.cuh"
#include "shape.cuh"

// A or B, as `thread_loads.cuh` loads it.
struct Rows {
  const u8* data;
  i64 batch_bytes[2];
  u32 pitch_bytes;
  int lines, depth;

  INLINE void prefetch_maps() const {}
};

using InputB = Either<load_path == Load::tma, Input, Rows>;
#if GEMM_PACKED
#include "weights.cuh"
using InputA = PackedInput;
#else
using InputA = InputB;
#endif

// For `gather_warp.cuh`.
struct Gather {
  const u8* a;
  const int* indices;
  i64 index_stride;
  u32 pitch_bytes;
  int row_bytes, last_source;
};

struct Arguments {
  InputA a;
  InputB b[GEMM_B_HALVES];
  SliceMaps sliced[GEMM_SLICED];  // each output, and then the halves of `z_in` if they are loaded in slices
  EpilogueArguments epilogue;
  Schedule schedule;
  LastWave last_wave;
  KRanges ranges;  // `split` of them in each part
  int prefetch_steps;
  int lead_steps;   // by which each consumer finishes a tile ahead of the next one, or 0
  int slice_steps;  // between the writes of two held slices
  int slabs_of_k;
  Strided scales_a, scales_b[GEMM_HALVES];  // of blocks
  Experts experts;
  Gather gather;
  Originals originals;  // of limbs

  INLINE void prefetch_maps() const {
    a.prefetch_maps();
    for (const InputB& half : b) half.prefetch_maps();
  }

  INLINE void prefetch_slice_maps() const {
    for (const SliceMaps& maps : sliced) maps.prefetch<tile_columns>();
  }
};
