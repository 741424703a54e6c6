// Writing a tile. A lane holds `Core::rows` rows by `Core::pairs` pairs of neighbouring columns, which lie
// `row_of` and `column_of` from its first. The lanes of a warp stand in `lane_rows` rows, `lane_row_spacing` apart.
// For a gate, the lane's next `Core::pairs` pairs are the same columns of the up half.
#pragma once
#include "core.cuh"

// Passes one row from each lane through shared memory, so that the warp stores whole lines in 16-byte vectors.
class Staging {
 public:
  INLINE void put(int column, const Packed<Epilogue::Output>& pair) const {
    const SharedAddress to = buffer + Core::lane_row() * pitch + (Core::lane_column() + column) * output_bytes;
    const u32* words = pair.words;
    if constexpr (output_bytes == 2) ptx::store_shared(to, words[0]);
    if constexpr (output_bytes == 4) ptx::store_shared(to, words[0], words[1]);
    if constexpr (output_bytes == 8) ptx::store_shared(to, uint4{words[0], words[1], words[2], words[3]});
  }

  INLINE void store(const Strided& d, const EpilogueArguments& arguments, const Tile& tile, int first_row) const {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < vectors; first += warp_threads) {
      const int line = (first + ptx::lane()) / line_vectors, byte = ptx::lane() % line_vectors * vector_bytes;
      const int row = first_row + line * Core::lane_row_spacing,
                column = tile.column + warp_column() + byte / output_bytes;
      if ((vectors >= warp_threads || line < Core::lane_rows) && row < tile.end_row(arguments) && column < arguments.n) {
        auto* to = d.matrix<Bits<output_bytes>>(tile.batch) + row * d.row_stride + column;
        *reinterpret_cast<uint4*>(to) = ptx::load_shared<uint4>(buffer + line * pitch + byte);
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int output_bytes = sizeof(Epilogue::Output);
  static constexpr int line_vectors = warp_columns * output_bytes / vector_bytes;
  static constexpr int vectors = Core::lane_rows * line_vectors;
  static constexpr int pitch = (warp_columns + 8) * output_bytes;  // the padding spreads the lanes' rows over the banks
  static_assert(!GEMM_STAGED || line_vectors <= warp_threads);
  static_assert(!GEMM_STAGED || warps * Core::lane_rows * pitch <= GEMM_TABLE_OFFSET);

  const SharedAddress buffer = shared_base() + threadIdx.x / warp_threads * Core::lane_rows * pitch;
};

INLINE void write_tile(const EpilogueArguments& arguments, const Core& core, const Tile& tile) {
  const Staging staging;
  if constexpr (GEMM_STAGED) __syncthreads();  // the staging buffers take the ring's place
  for_each_index<0, Core::rows>([&]<int row>() {
    const int first_row = tile.row + warp_row() + Core::row_of(row);
    if (first_row >= tile.end_row(arguments)) return;
    const Epilogue epilogue(arguments, tile.batch, first_row + Core::lane_row() * Core::lane_row_spacing,
                            tile.column + warp_column() + Core::lane_column(), {tile.end_row(arguments), arguments.n});
    // A direct store writes every output at once.
    for_each_index<0, GEMM_STAGED ? outputs : 1>([&]<int output>() {
      for_each_index<0, Core::pairs>([&]<int pair>() {
        const Sum *gate = core.two<row, pair>(), *up = core.two<row, pair + (halves - 1) * Core::pairs>();
        const auto first = sums_of(gate[0], up[0]), second = sums_of(gate[1], up[1]);
        if constexpr (GEMM_STAGED) {
          staging.put(Core::column_of(pair), epilogue.apply<true, output>(first, second, 0, Core::column_of(pair)));
        } else {
          epilogue.write(first, second, 0, Core::column_of(pair));
        }
      });
      if constexpr (GEMM_STAGED) staging.store(output_of(arguments, output), arguments, tile, first_row);
    });
  });
}
