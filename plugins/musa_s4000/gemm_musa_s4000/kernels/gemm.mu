// The GEMM for the MTT S4000. A warp is 128 threads, which all take part in each 32×32×16 MMA and all pass it the
// same address. `warpSize` may read 32, so nothing here uses it.
//
// Each thread moves one 16-byte vector of A and one of B in each step of K. There are two ways to overlap that with
// the MMAs:
//
//   one stage    the next step waits in registers. One barrier says that the stage is full, and a second that it has
//                been read. Without the second, a fast warp overwrites what a slow one still needs.
//   two stages   the next step is copied asynchronously into the other stage. One barrier does both jobs.
#include "loader.muh"
#if GEMM_WMMA
#include "wmma_tile.muh"
#else
#include "builtin_tile.muh"
#endif

INLINE void multiply_through_registers(WarpTile& sums, Loaders& loaders, int steps, u8* stage) {
  Vector a = loaders.a.fetch(0), b = loaders.b.fetch(0);
  for (int step = 1; step <= steps; ++step) {
    loaders.a.put(a, stage), loaders.b.put(b, stage);
    __syncthreads();
    // Each step starts with the operand that the last one ended with, whose cache lines are the warmer.
    if (step % 2) {
      b = loaders.b.fetch(step), a = loaders.a.fetch(step);
    } else {
      a = loaders.a.fetch(step), b = loaders.b.fetch(step);
    }
    if (loaders.warp_has_work) sums.multiply(stage);
    __syncthreads();
  }
}

#if GEMM_STAGES == 2
INLINE void multiply_asynchronously(WarpTile& sums, Loaders& loaders, int steps, u8* stages) {
  loaders.a.copy(0, stages), loaders.b.copy(0, stages);
  for (int step = 0; step < steps; ++step) {
    __musa_memcpy_g2s_wait();
    __syncthreads();
    u8* const next = stages + (step + 1) % 2 * stage_bytes;
    if (step + 1 < steps) loaders.a.copy(step + 1, next), loaders.b.copy(step + 1, next);
    if (loaders.warp_has_work) sums.multiply(stages + step % 2 * stage_bytes);
  }
  __musa_memcpy_g2s_wait();  // at K = 0
}
#endif

// Straight from the fragments, with no shared memory. `stand_in/musa_builtins.h` has the table of where a lane's sums lie.
INLINE void write_tile(const EpilogueArguments& arguments, const WarpTile& sums, const Tile& tile) {
  const int row = tile.row + warp_row() + lane() / 8 % 4 + lane() / 64 * 4;
  const int column = tile.column + warp_column() / halves + lane() % 8 + lane() / 32 % 2 * 8;
#pragma unroll
  for (int index = 0; index < fragments_m * fragments_n; ++index) {
    const int m = index / fragments_n, n = index % fragments_n;
    if (row + m * mma_side >= arguments.m || column + n * (mma_side / halves) >= arguments.n) continue;
    const Epilogue epilogue(arguments, tile.batch, row + m * mma_side, column + n * (mma_side / halves));
#pragma unroll
    for (int value = 0; value < lane_sums; value += halves) {
      epilogue.write_one(sums_of(sums.at(m, n, value), sums.at(m, n, value + halves - 1)), value / 2 * 8,
                         value % 2 * 16);
    }
  }
}

extern "C" __global__ __launch_bounds__(threads) void GEMM_KERNEL(const Arguments arguments) {
  extern __shared__ __attribute__((aligned(128))) u8 shared[];
  const Tile tile(arguments);
  Loaders loaders(arguments, tile);
  WarpTile sums;
  const int steps = ceil_div(arguments.k, step_k);
#if GEMM_STAGES == 2
  multiply_asynchronously(sums, loaders, steps, shared);
#else
  multiply_through_registers(sums, loaders, steps, shared);
#endif
  write_tile(arguments.epilogue, sums, tile);
}
