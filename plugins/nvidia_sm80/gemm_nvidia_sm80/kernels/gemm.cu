// The Ampere GEMM. Every warp of a block both loads and multiplies. It multiplies on the tensor cores, or with FMA
// instructions for true FP32, as `core.cuh` describes.
//
// A step of K fills one stage of a ring, and is multiplied in slices. Three things are in flight at once: the copies
// for later steps, the fragments of the next slice, and the products of this one. There is one barrier in each step,
// before its last slice. By then every thread has read the whole stage, and its copies for the next have landed.
#include "copier.cuh"
#include "output.cuh"

INLINE SharedAddress next_stage(SharedAddress stage) {
  return stage == shared_base() + (stages - 1) * stage_bytes ? shared_base() : stage + stage_bytes;
}

// Fills all stages but one. The last step goes first, since it alone can be ragged.
INLINE void start_ring(Copier& copier) {
  copier.copy_last_step(shared_base());
  ptx::commit_copies();
#pragma unroll
  for (int stage = 1; stage < stages - 1; ++stage) {
    copier.copy_share<0, 1>(shared_base() + stage * stage_bytes);
    ptx::commit_copies();
  }
}

INLINE void wait_for_next_stage() {
  ptx::wait_for_copies<stages - 2>();
  __syncthreads();
}

INLINE void multiply_tile(Core& core, Copier& copier, int steps) {
  SharedAddress reading = shared_base(), writing = shared_base() + (stages - 1) * stage_bytes;
  wait_for_next_stage();
  core.load<0>(reading);
#pragma unroll 1
  do {
    for_each_index<0, Core::slices - 1>([&]<int slice>() {
      core.load<slice + 1>(reading);
      if constexpr (slice < Core::copying_slices) copier.copy_share<slice, Core::copying_slices>(writing);
      core.multiply<slice>();
    });
    ptx::commit_copies();
    wait_for_next_stage();
    writing = reading, reading = next_stage(reading);
    core.load<0>(reading);
    core.multiply<Core::slices - 1>();
  } while (--steps > 0);
}

// With experts as rows, the grid has a block for each tile that any offsets could make, and some find none.
INLINE bool find_job(const Arguments& arguments) {
  const int warp = ptx::warp();
  ptx::wait_for_previous_grid();
  if (warp == 0) arguments.experts.write_table<tile_m>();
  __syncthreads();
  if constexpr (!grouped) return true;
  arguments.experts.clear_unused_tokens(arguments.epilogue, i64(blockIdx.x) * warps + warp, i64(gridDim.x) * warps);
  __syncwarp();
  return blockIdx.x < arguments.experts.jobs();
}

extern "C" __global__ __launch_bounds__(threads, GEMM_BLOCKS_PER_SM)
void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  if constexpr (has_table) {
    if (!find_job(arguments)) return;
  }
  const KRange range = Tile(arguments).range(arguments);
  Copier copier(arguments, Tile(arguments), range);
  Core core(arguments);
  ptx::wait_for_previous_grid();
  start_ring(copier);
  ptx::let_next_grid_start();
  multiply_tile(core, copier, range.steps);
  core.finish(arguments);
  write_tile(arguments.epilogue, core, Tile(arguments));
}
