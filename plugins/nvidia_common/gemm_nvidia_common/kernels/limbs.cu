// Splits fp32 A and B, of any strides, into the limbs of `limbs.cuh`. A line is a row of A or a column of B.
//
// A block takes a patch of lines, and a warp eight of them. Four lanes share a run, so whether the lines or K are
// contiguous, a warp reads and writes whole sectors.
#include "limbs.cuh"
#include "ptx/threads.cuh"
#include "scheduler.cuh"

constexpr int vector_values = vector_bytes / sizeof(bf16), run_vectors = limb_run / vector_values;
constexpr int patch_lines = GEMM_PATCH_LINES, patch_runs = GEMM_PATCH_K / limb_run;

struct Factor {
  Strided source;
  uint4* destination;
  Schedule patches;  // down the lines, and across K
  int lines;
  int in_vectors;  // whether K is contiguous, and each line starts on 16 bytes
};

struct Arguments {
  Factor factors[2];
  int k;
};

using Values = float[vector_values];

// With zeros beyond K.
INLINE void load(Values& values, const Factor& factor, const float* line, int first, int k) {
  const float* from = line + first * factor.source.column_stride;
  if (factor.in_vectors && first + vector_values <= k) {
#pragma unroll
    for (int i = 0; i < vector_values; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(from + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < vector_values; ++i) values[i] = first + i < k ? from[i * factor.source.column_stride] : 0;
  }
}

INLINE uint4 take_limbs(Values& of) {
  return {take_limb(of[0], of[1]), take_limb(of[2], of[3]), take_limb(of[4], of[5]), take_limb(of[6], of[7])};
}

extern "C" __global__ __launch_bounds__(patch_lines * run_vectors)
void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  const u32 of_a = arguments.factors[0].patches.tiles;
  const bool is_b = blockIdx.x >= of_a;
  const Factor& factor = arguments.factors[is_b];
  const TilePosition patch = factor.patches.locate(blockIdx.x - is_b * of_a);
  const int line = patch.row * patch_lines + threadIdx.x / run_vectors, vector = threadIdx.x % run_vectors;
  const float* from = factor.source.matrix<const float>(patch.batch) + line * factor.source.row_stride;
  const i64 matrix = i64(patch.batch[1]) * factor.patches.inner_batch.value + patch.batch[0];
  const i64 first_run = ((matrix * factor.lines + line) * ceil_div(arguments.k, GEMM_PATCH_K) + patch.column) * patch_runs;
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();
  if (line >= factor.lines) return;

  Values values[patch_runs];
#pragma unroll
  for (int run = 0; run < patch_runs; ++run) {
    load(values[run], factor, from, (patch.column * patch_runs + run) * limb_run + vector * vector_values, arguments.k);
  }
  uint4* const to = factor.destination + first_run * limb_count * run_vectors + vector;
#pragma unroll
  for (int run = 0; run < patch_runs; ++run) {
#pragma unroll
    for (float& value : values[run]) value *= limb_scale;
#pragma unroll
    for (int limb = 0; limb < limb_count; ++limb) to[(run * limb_count + limb) * run_vectors] = take_limbs(values[run]);
  }
}
