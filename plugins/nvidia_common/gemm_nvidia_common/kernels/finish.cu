// Adds up the partial sums of a product whose K was cut into parts, always in the same order, and applies the
// epilogue. With no parts it finishes a product whose K is 0.
//
// A block takes `pairs_per_block` pairs of columns. When there are many parts, several threads share each pair.
// For a gate, each row of the partial sums is the gate's half and then the up half.
#include "epilogue.cuh"
#include "ptx/threads.cuh"

using Partial = GEMM_SUM;
using Sum = Either<is_same<Partial, int32>, int64, Partial>;
constexpr int threads = GEMM_THREADS;
constexpr int threads_per_pair = GEMM_THREADS_PER_PAIR;
constexpr int pairs_per_block = threads / threads_per_pair;

struct Arguments {
  EpilogueArguments epilogue;
  const Pair<Partial>* partials;  // [parts, pairs], where rows are padded to whole pairs
  i64 pairs;                      // over all batches
  int parts, pairs_per_row, inner_batch;
};

// One part's sums for a pair of elements. Nothing has written the padding of an odd row, so it is not read.
INLINE void add_part(Pair<Sum> (&sums)[halves], const Arguments& arguments, int part, i64 pair) {
  if constexpr (halves == 1 && GEMM_OUTPUT_PAIRED) {
    const Pair<Partial> partial = arguments.partials[part * arguments.pairs + pair];
    sums[0] = {sums[0].first + partial.first, sums[0].second + partial.second};
  } else {
    const int n = arguments.epilogue.n, column = pair % arguments.pairs_per_row * 2;
    const i64 line = part * (arguments.pairs / arguments.pairs_per_row) + pair / arguments.pairs_per_row;
    const int pitch = halves == 1 ? arguments.pairs_per_row : n;  // in pairs
#pragma unroll
    for (int half = 0; half < halves; ++half) {
      const Partial* first = &arguments.partials[line * pitch].first + i64(half) * n + column;
      sums[half] = {sums[half].first + first[0], sums[half].second + first[column + 1 < n ? 1 : 0]};
    }
  }
}

extern "C" __global__ __launch_bounds__(threads) void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  __shared__ Pair<Sum> shares[halves][threads_per_pair][pairs_per_block];
  const int share = threadIdx.x / pairs_per_block, place = threadIdx.x % pairs_per_block;
  const i64 pair = i64(blockIdx.x) * pairs_per_block + place;
  const int parts = pair < arguments.pairs ? arguments.parts : 0;
  ptx::wait_for_previous_grid();
  ptx::let_next_grid_start();

  Pair<Sum> sums[halves] = {};
#pragma unroll 8
  for (int part = share; part < parts; part += threads_per_pair) add_part(sums, arguments, part, pair);
  if constexpr (threads_per_pair > 1) {
    for_each_index<0, halves>([&]<int half>() { shares[half][share][place] = sums[half]; });
    __syncthreads();
    if (share > 0) return;
#pragma unroll
    for (int other = 1; other < threads_per_pair; ++other) {
      for_each_index<0, halves>([&]<int half>() {
        const Pair<Sum>& more = shares[half][other][place];
        sums[half] = {sums[half].first + more.first, sums[half].second + more.second};
      });
    }
  }
  if (pair >= arguments.pairs) return;

  const i64 line = pair / arguments.pairs_per_row;
  const int batch = line / arguments.epilogue.m;
  const int batch_axes[2] = {batch % arguments.inner_batch, batch / arguments.inner_batch};
  const int row = line % arguments.epilogue.m, column = pair % arguments.pairs_per_row * 2;
  const Pair<Sum> &gate = sums[0], &up = sums[halves - 1];
  Epilogue(arguments.epilogue, batch_axes, row, column)
      .write(sums_of(gate.first, up.first), sums_of(gate.second, up.second), 0, 0);
}
