// The tiled kernel's compile-time shape. `geometry.py` works out every size, and `launches.py` passes them as macros.
#pragma once
#include "epilogue.cuh"
#include "experts.cuh"
#include "k_ranges.cuh"
#include "limbs.cuh"
#include "ptx/shared.cuh"
#include "scheduler.cuh"

using Sum = GEMM_SUM;

constexpr bool on_tensor_cores = GEMM_TENSOR_CORES;
constexpr int tile_m = GEMM_TILE_M, tile_n = GEMM_TILE_N;
constexpr int warps_m = GEMM_WARPS_M, warps_n = GEMM_WARPS_N, warps = warps_m * warps_n;
constexpr int warp_m = tile_m / warps_m, warp_n = tile_n / warps_n;
// For a gate, a block and each warp have both halves of their columns of D. Each half of B has a panel of its own.
constexpr int tile_columns = tile_n / halves, warp_columns = warp_n / halves;
constexpr int threads = warps * warp_threads;
constexpr int step_k = GEMM_STEP_K;
constexpr int stages = GEMM_STAGES;
constexpr int bank_row_bytes = 128;  // once across the banks of shared memory

// A panel is one operand's part of a stage. A line is a row of A or a column of B. A row of the panel is
// contiguous in global memory: one line if the operand is K-major, and otherwise one k.
template <class ElementType, int line_count, bool is_k_major> struct PanelShape {
  using Element = ElementType;
  static constexpr int element_bytes = sizeof(Element);
  static constexpr int lines = line_count;
  static constexpr bool k_major = is_k_major;
  static constexpr int rows = k_major ? lines : step_k;
  static constexpr int row_bytes = (k_major ? step_k : lines) * element_bytes;
};

// For the tensor cores, a panel keeps its order. A swizzle puts the rows that a warp reads together on different banks.
template <class Shape, int offset> struct SwizzledPanel : Shape {
  static constexpr int copy_bytes = vector_bytes;
  static constexpr int bytes = Shape::rows * Shape::row_bytes;
  // The swizzle exchanges pieces of `unit` bytes, within each `span` bytes of a row.
  static constexpr int unit = Shape::element_bytes == 8 ? 2 * vector_bytes : vector_bytes;
  static constexpr int span = smaller(Shape::row_bytes, bank_row_bytes);

  static constexpr u32 at(u32 row, u32 byte) {
    return offset + row * Shape::row_bytes + (byte ^ row / (bank_row_bytes / span) * unit % span);
  }

  // `down` is a multiple of the swizzle's period, and `right` shares no bit with the byte of `place`.
  static constexpr u32 moved(u32 place, int down, int right) {
    return (place ^ right % span) + down * Shape::row_bytes + right / span * span;
  }
};

// For FMA, the lines at each k lie side by side. A K-major operand is turned as it is copied, one element at a time,
// and padding keeps those stores on different banks. Turning it in registers would pair operands in one register bank.
template <class Shape, int offset> struct PlainPanel : Shape {
  using Shape::element_bytes;
  static constexpr int copy_bytes = Shape::k_major ? element_bytes : vector_bytes;
  static constexpr int pitch = Shape::lines * element_bytes + (Shape::k_major ? vector_bytes : 0);
  static constexpr int bytes = step_k * pitch;

  static constexpr u32 element(u32 line, u32 k) { return offset + k * pitch + line * element_bytes; }
  static constexpr u32 at(u32 row, u32 byte) {
    return Shape::k_major ? element(row, byte / element_bytes) : element(byte / element_bytes, row);
  }
  static constexpr u32 moved(u32 place, int down, int right) { return place + (at(down, right) - offset); }
};

template <class Shape, int offset>
using Panel = Either<on_tensor_cores, SwizzledPanel<Shape, offset>, PlainPanel<Shape, offset>>;
using PanelA = Panel<PanelShape<GEMM_A_ELEMENT, tile_m, GEMM_A_K_MAJOR>, 0>;
using PanelB = Panel<PanelShape<GEMM_B_ELEMENT, tile_columns, GEMM_B_K_MAJOR>, PanelA::bytes>;

// After the panels, if blocks of A or B have fp32 scales.
constexpr int stage_scale_bytes = GEMM_STAGE_SCALE_BYTES;
constexpr bool block_scaled = stage_scale_bytes > 0;

// A or B. Each of its rows starts on 16 bytes.
struct Input {
  const u8* data;
  i64 batch_bytes[2], pitch_bytes;
};

struct DenseInput {
  Input half[GEMM_HALVES];
};

#if GEMM_PACKED
#include "weights.cuh"
using InputB = PackedInput;
constexpr int tile_pieces = tile_columns / strip_rows * strip_pieces;
constexpr int stage_bytes = PanelA::bytes + tile_pieces * piece_pitch;
#else
using InputB = DenseInput;
constexpr int stage_bytes = PanelA::bytes + halves * PanelB::bytes + stage_scale_bytes;
#endif
static_assert(stage_bytes == GEMM_STAGE_BYTES);

// `launches.py` fills this in.
struct Arguments {
  Input a;
  InputB b;
  EpilogueArguments epilogue;
  Schedule schedule;
  int k;
  KRanges ranges;
  Strided scales_a, scales_b[GEMM_HALVES];  // of blocks
  Experts experts;
  Originals originals;  // for true fp32 on the tensor cores
};

// With experts, their table must have been written.
struct Tile {
  int row, column;
  int batch[2];
  int end_token = 0;  // of its expert, if tokens are rows
  TokenRun terms{};   // of its expert, if tokens run along K

  INLINE explicit Tile(const Arguments& arguments) {
    if constexpr (grouped) {
      const ExpertTile at = arguments.experts.locate<tile_m>(blockIdx.x);
      row = at.token, column = at.across * tile_columns;
      batch[0] = at.expert, batch[1] = 0, end_token = at.end_token;
    } else {
      const TilePosition at = arguments.schedule.locate(blockIdx.x);
      row = at.row * tile_m, column = at.column * tile_columns;
      batch[0] = at.batch[0], batch[1] = at.batch[1];
      if constexpr (tokens_along_k) terms = arguments.experts.tokens_of(batch[0]);
    }
  }

  INLINE int end_row(const EpilogueArguments& d) const { return grouped ? end_token : d.m; }
  INLINE int depth(const Arguments& arguments) const { return tokens_along_k ? terms.end - terms.first : arguments.k; }

  // Its steps count from the first of its `terms`.
  INLINE KRange range(const Arguments& arguments) const {
    return tokens_along_k ? KRange{0, terms.steps(step_k)} : arguments.ranges.of_part(batch);
  }
};

// The corner of a warp's own part of the tile.
INLINE int warp_row() { return threadIdx.x / warp_threads % warps_m * warp_m; }
INLINE int warp_column() { return threadIdx.x / warp_threads / warps_m * warp_columns; }
