// A batch of tiny products, in fp32 or fp64. A block copies the whole of A and B for many of them into shared memory.
// Each thread then sums small tiles of D, in the order of K. Other blocks on the SM keep the memory busy meanwhile.
//
// No size is compiled in. `tiny.py` works out how each factor is copied, and where it then lies.
#include "epilogue.cuh"
#include "ptx/copies.cuh"
#include "ptx/shared.cuh"
#include "scheduler.cuh"

constexpr int own_rows = GEMM_OWN_ROWS, own_columns = GEMM_OWN_COLUMNS;
constexpr int element_bytes = sizeof(Real);

// A or B. A strip is a row or a column, whichever lies closer together, and one copy moves a unit of it. Sizes and
// strides are in bytes.
struct Factor {
  const u8* data;
  i64 batch_strides[2], strip_stride, unit_stride;
  int unit_bytes;
  int dense_bytes;  // of a matrix, if the batch is one dense array, or else 0
  Divisor matrix_units, strip_units;
  // In shared memory. A factor that is the same in every product has a `matrix_pitch` of 0.
  int offset, matrix_pitch, strip_pitch, strip_padding, line_pitch, k_pitch;
};

// A block's products are neighbours along the inner batch axis.
struct Arguments {
  Factor a, b;
  EpilogueArguments epilogue;
  int k, block_products, inner_batch;
  Divisor inner_blocks;
  Divisor product_tiles, row_tiles;  // the threads' tiles in a matrix of D, and across it
  int column_tiles;                  // down it
};

// For matrices that follow each other with no gap. Whatever their size, they go in vectors.
INLINE void copy_dense(const Factor& factor, SharedAddress to, const u8* from, int matrices) {
  const int bytes = matrices * factor.dense_bytes;
#pragma unroll 4
  for (int byte = threadIdx.x * vector_bytes; byte < bytes; byte += blockDim.x * vector_bytes) {
    const int padding = factor.strip_units.divide(byte / vector_bytes).quotient * factor.strip_padding;
    ptx::copy_async<vector_bytes>(to + byte + padding, from + byte, min(bytes - byte, vector_bytes));
  }
}

template <int unit_bytes>
INLINE void copy_strips(const Factor& factor, SharedAddress to, const u8* from, int matrices) {
#pragma unroll 2
  for (int index = threadIdx.x; index < matrices * factor.matrix_units.value; index += blockDim.x) {
    const auto [matrix, in_matrix] = factor.matrix_units.divide(index);
    const auto [strip, unit] = factor.strip_units.divide(in_matrix);
    const u8* strip_start = from + u32(matrix) * factor.batch_strides[0] + u32(strip) * factor.strip_stride;
    ptx::copy_async<unit_bytes>(to + matrix * factor.matrix_pitch + strip * factor.strip_pitch + unit * unit_bytes,
                                strip_start + u32(unit) * factor.unit_stride);
  }
}

INLINE void copy(const Factor& factor, const int (&first)[2], int products) {
  const SharedAddress to = shared_base() + factor.offset;
  const u8* from = factor.data + first[0] * factor.batch_strides[0] + first[1] * factor.batch_strides[1];
  const int matrices = factor.matrix_pitch ? products : 1;
  if (factor.dense_bytes) {
    copy_dense(factor, to, from, matrices);
  } else if (factor.unit_bytes == vector_bytes) {
    copy_strips<vector_bytes>(factor, to, from, matrices);
  } else {
    copy_strips<element_bytes>(factor, to, from, matrices);
  }
}

// A thread's rows of A or columns of B. One beyond the last stands for the last, and its sums are never written.
template <int count> class OwnLines {
 public:
  Real values[count];

  template <class Number>
  INLINE OwnLines(const Factor& factor, int product, int lines, Number number_of) : k_pitch(factor.k_pitch) {
    const SharedAddress matrix = shared_base() + factor.offset + product * factor.matrix_pitch;
#pragma unroll
    for (int i = 0; i < count; ++i) starts[i] = matrix + min(number_of(i), lines - 1) * factor.line_pitch;
  }

  INLINE void load_next_k() {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = ptx::load_shared<Real>(starts[i] + offset);
    offset += k_pitch;
    hide_from_compiler(offset);  // or it would advance each line's address
  }

 private:
  const int k_pitch;
  SharedAddress starts[count];
  int offset = 0;
};

// The tiles of a matrix interleave, by rows and by pairs of columns, so that neighbouring threads write side by side.
INLINE void multiply_tile(const Arguments& arguments, const int (&batch)[2], int product, int tile, bool writes) {
  const auto [row, pair] = arguments.row_tiles.divide(tile);
  const auto down = [&](int i) { return i * arguments.column_tiles; };
  const auto right = [&](int j) { return j / 2 * 2 * int(arguments.row_tiles.value) + j % 2; };
  const int first_row = row, first_column = 2 * pair;
  OwnLines<own_rows> a(arguments.a, product, arguments.epilogue.m, [&](int i) { return first_row + down(i); });
  OwnLines<own_columns> b(arguments.b, product, arguments.epilogue.n, [&](int j) { return first_column + right(j); });

  Real sums[own_rows][own_columns] = {};
#pragma unroll 4
  for (int k = 0; k < arguments.k; ++k) {
    a.load_next_k(), b.load_next_k();
#pragma unroll
    for (int index = 0; index < own_rows * own_columns; ++index) {
      const int i = index / own_columns, j = index % own_columns;
      sums[i][j] = multiply_add(a.values[i], b.values[j], sums[i][j]);
    }
  }

  if (!writes) return;
  const Epilogue epilogue(arguments.epilogue, batch, first_row, first_column);
  for_each_index<0, own_rows * own_columns / 2>([&]<int index>() {
    constexpr int i = 2 * index / own_columns, j = 2 * index % own_columns;
    epilogue.write(sums[i][j], sums[i][j + 1], down(i), right(j));
  });
}

extern "C" __global__ __launch_bounds__(GEMM_MOST_THREADS)
void GEMM_KERNEL(const __grid_constant__ Arguments arguments) {
  const auto [outer, inner_block] = arguments.inner_blocks.divide(blockIdx.x);
  const int first[2] = {inner_block * arguments.block_products, outer};
  const int products = min(arguments.block_products, arguments.inner_batch - first[0]);
  ptx::wait_for_previous_grid();
  copy(arguments.a, first, products);
  copy(arguments.b, first, products);
  ptx::commit_copies();
  ptx::let_next_grid_start();
  ptx::wait_for_copies<0>();
  __syncthreads();

  // A warp stays together, so that offsets along K can lie in uniform registers. A spare lane repeats the last tile.
  const int tiles = products * arguments.product_tiles.value;
#pragma unroll 1
  for (int warp_first = ptx::warp() * warp_threads; warp_first < tiles; warp_first += blockDim.x) {
    const int index = warp_first + ptx::lane();
    const auto [product, tile] = arguments.product_tiles.divide(min(index, tiles - 1));
    multiply_tile(arguments, {first[0] + product, first[1]}, product, tile, index < tiles);
  }
}
