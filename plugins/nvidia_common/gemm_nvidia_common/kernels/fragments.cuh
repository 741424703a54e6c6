// Packed weights, from shared memory to the registers from which mma.sync or wgmma takes them.
//
// A warp has 16 rows of a strip. For 16 elements of K, a thread's fragment is four pairs: pair p lies in the thread's
// row p % 2. The planes are stored so that a thread's codes for a slab are whole vectors, and so that the values of its
// two rows alternate in every plane.
//
// A code first becomes an exact 16-bit number. Scaling it then rounds once.
#pragma once
#include "ptx/pairs.cuh"
#include "ptx/shared.cuh"
#include "weights.cuh"

struct e8m0 { u8 bits; };
enum class Code { uint4, e2m1, e4m3 };

using WeightElement = GEMM_WEIGHT_ELEMENT;
using WeightScale = GEMM_WEIGHT_SCALE;
using Fragment = u32[4];

constexpr int slab_fragments = 4;
constexpr int strip_lines = strip_rows / 2;  // a line is the two rows that four threads share

// Constants for arithmetic on pairs: the same 16 bits in both halves of a word.
constexpr u32 in_both_halves(u32 bits) { return bits * 0x10001; }
template <class Half> constexpr int mantissa_bits = is_same<Half, bf16> ? 7 : 10;
template <class Half> constexpr int exponent_bias = is_same<Half, bf16> ? 127 : 15;
template <class Half, int exponent>
constexpr u32 pair_of_powers = in_both_halves((exponent_bias<Half> + exponent) << mantissa_bits<Half>);

// NVFP4's weights reach the tensor cores too small by 2 to this power, and `Factors` makes up for it.
constexpr int deferred_exponent = 7;

// Where a thread finds its two rows, in the first piece of a strip's half.
class RowPlaces {
 public:
  // `first_row` is the strip's, in the whole matrix. Unless the half is shifted, it is a multiple of 64.
  INLINE RowPlaces(int first_row, int warp, bool is_shifted) : is_shifted(is_shifted) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const u32 down = 16 * warp + 8 * own + ptx::lane() / 4, row = is_shifted ? first_row % strip_rows + down : down;
      places[own] = is_shifted ? Place{row / strip_rows * piece_pitch, row % strip_rows / 16 * 8 + row % 8, row / 8 % 2}
                               : Place{0, 8 * u32(warp) + ptx::lane() / 4, u32(own)};
      blocks[own] = (first_row + (is_shifted ? down : 0)) / block_rows % span_blocks;
    }
  }

  // Reads `bytes` in which values of `bits` alternate between the rows. Each line has `line_bytes`.
  template <int bytes, int bits> INLINE void read(u32* words, SharedAddress first, int line_bytes) const {
    load<bytes>(words, first + places[0].piece + places[0].line * line_bytes);
    if (!is_shifted) return;
    u32 lower[ceil_div(bytes, 4)];
    load<bytes>(lower, first + places[1].piece + places[1].line * line_bytes);
    if constexpr (bits == 32) {
#pragma unroll
      for (int at = 0; at < bytes / 4; at += 2) {
        words[at] = places[0].side ? words[at + 1] : words[at];
        words[at + 1] = places[1].side ? lower[at + 1] : lower[at];
      }
    } else {
      constexpr u32 even = ~0u / ((1 << bits) + 1);  // a mask of every other value, from the lowest
#pragma unroll
      for (int at = 0; at < ceil_div(bytes, 4); ++at) {
        words[at] = words[at] >> bits * places[0].side & even | (lower[at] >> bits * places[1].side & even) << bits;
      }
    }
  }

  // The same for the fp32 scales of square blocks.
  INLINE void read_blocks(u32* words, SharedAddress first) const {
    load<4>(words, first + places[0].piece + 4 * blocks[0]);
    words[1] = words[0];
    if (is_shifted) load<4>(words + 1, first + places[1].piece + 4 * blocks[1]);
  }

 private:
  struct Place {
    u32 piece, line, side;  // the piece's offset in bytes, the line in it, and which of the line's two rows
  };

  bool is_shifted;
  Place places[2];
  u32 blocks[2];

  template <int bytes> INLINE static void load(u32* words, SharedAddress from) {
    if constexpr (bytes == 16) {
      const uint4 four = ptx::load_shared<uint4>(from);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else if constexpr (bytes == 8) {
      const uint2 two = ptx::load_shared<uint2>(from);
      words[0] = two.x, words[1] = two.y;
    } else {
      words[0] = ptx::load_shared<Bits<bytes>>(from);
    }
  }
};

// A thread's share of a few slabs of one piece, in registers.
template <int slab_count, class Element = WeightElement, class Scale = WeightScale> class PackedRows {
 public:
  // If a span is longer than one slab, `first_slab` starts one, or all these slabs lie in one.
  INLINE void read(SharedAddress piece, const RowPlaces& rows, int first_slab) {
    const SharedAddress own = piece + code_run.offset + first_slab * code_run.span_bytes + ptx::lane() % 4 * vector_bytes;
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      const auto start = [&](Run run) { return piece + run.offset + (run.span_of(first_slab) + span) * run.span_bytes; };
      if constexpr (block_rows > 1) {
        rows.read_blocks(scales[span], start(scale_run));
      } else {
        rows.read<scale_bytes, 8 * sizeof(Scale)>(scales[span], start(scale_run), scale_bytes);
      }
      if constexpr (has_zeros) rows.read<span_groups, 4>(&zeros[span], start(zero_run), span_groups);
    }
#pragma unroll
    for (int vector = 0; vector < slab_count * slab_vectors; ++vector) {
      rows.read<vector_bytes, is_wide ? 16 : 4>(&codes[4 * vector], own + vector * strip_lines * line_bytes, line_bytes);
    }
  }

  // For a whole warp. The fragments follow each other along K from number `first`, and lie in one slab.
  template <int first, int count> INLINE void convert(Fragment (&fragments)[count]) const {
    if constexpr (is_same<Scale, e8m0> && holds_scales) {
      // A scale of up to 1 has room for what e2m1 lacks, and real weights have no others.
      constexpr u32 above_one = 0x80808080;
      if (__any_sync(~0u, scales[first / slab_fragments][0] & above_one)) return convert_with<false, first>(fragments);
    }
    convert_with<code == Code::e2m1 && holds_scales, first>(fragments);
  }

  // The same with no branch, so that what was read may be undefined.
  template <int first, int count> INLINE void convert_blindly(Fragment (&fragments)[count]) const {
    convert_with<is_same<Scale, e4m3>, first>(fragments);
  }

 private:
  static constexpr Code code = Code::GEMM_WEIGHT_CODE;
  static constexpr bool is_wide = code == Code::e4m3, has_zeros = zero_run.spans > 0, is_bf16 = is_same<Element, bf16>;
  static constexpr int slab_vectors = 1 + is_wide, line_bytes = 4 * vector_bytes;
  static constexpr int spans = scale_run.span_of(slab_count - 1) + 1, span_groups = GEMM_SPAN_GROUPS;
  static constexpr int scale_bytes = 2 * span_groups * sizeof(Scale);

  // Whether the element type holds every scale. If not, scaling takes more instructions.
  static constexpr bool holds_scales =
      is_same<Scale, Element> || is_same<Scale, e4m3> || (is_same<Scale, e8m0> && is_bf16 && !is_wide);
  // An fp16 scale is the sum of two in bf16, and the smaller has so few bits that its product with a code is exact.
  static constexpr bool splits_scales = is_same<Scale, fp16> && is_bf16;
  // The type that a code has before it is scaled.
  using Exact = Either<holds_scales || splits_scales, Element, fp16>;

  static constexpr u32 one = pair_of_powers<Exact, 0>, negative = in_both_halves(0x8000), low_nibbles = in_both_halves(15);
  // 128 or 1024, at which the last bit of the mantissa counts 1.
  static constexpr u32 offset = pair_of_powers<Exact, mantissa_bits<Exact>>;
  // With its bits moved into place, an e2m1 is too small by the difference in the exponents' biases.
  static constexpr int lacking_exponent = exponent_bias<Exact> - 1;
  static constexpr u32 e2m1_lack = pair_of_powers<Exact, lacking_exponent>;

  u32 codes[slab_count * slab_vectors * 4], scales[spans][ceil_div(scale_bytes, 4)], zeros[spans];

  // With `folds`, e2m1 is left too small, and its scale makes up for that. This spares a multiplication.
  template <bool folds, int first, int count> INLINE void convert_with(Fragment (&fragments)[count]) const {
    for_each_index<4 * first, 4 * (first + count)>([&]<int at>() {
      constexpr int index = at / 4, pair = at % 4, span = scale_run.span_of(index / slab_fragments);
      constexpr int group = index % slab_fragments * span_groups / slab_fragments, row = pair % 2;
      u32 value = exact<index, pair>(zero_point(span, group, row));
      if constexpr (code == Code::e2m1 && !folds) value = ptx::multiply_pairs<Exact>(value, e2m1_lack);
      fragments[index - first][pair] = folds ? ptx::multiply_pairs<Element>(value, ptx::both(folded(scales[span], group), row))
                                             : scaled(value, scales[span], group, row);
    });
  }

  // What to add to `offset` plus a code.
  INLINE u32 zero_point(int span, int group, int row) const {
    if constexpr (has_zeros) return in_both_halves(zeros[span] >> 4 * (2 * group + row) & 15) + (negative | offset);
    return negative | offset | in_both_halves(8);
  }

  template <int index, int pair> INLINE u32 exact(u32 zero) const {
    if constexpr (code == Code::uint4) {
      return ptx::multiply_add_pairs<Exact>(ptx::mask_and_set(codes[index] >> 4 * pair, low_nibbles, offset), one, zero);
    } else if constexpr (code == Code::e2m1) {
      // One multiplication makes two copies: one with its sign at the top, and one with its other bits at the low end of
      // the exponent. That is too small by `e2m1_lack`. In fp16 the copies would overlap, so they are masked apart.
      const u32 nibbles = codes[index] >> 8 * (pair / 2) & low_nibbles << 4 * (pair % 2);
      constexpr int last_bit = mantissa_bits<Exact> - 1;  // where e2m1's one bit of mantissa goes
      constexpr u32 to_sign = 1 << (12 - 4 * (pair % 2)), to_magnitude = 1 << (last_bit - 4 * (pair % 2));
      constexpr u32 magnitude = in_both_halves(0b111 << last_bit);
      if constexpr (is_same<Exact, bf16>) {
        return nibbles * (to_sign + to_magnitude) & (negative | magnitude);
      } else {
        return ptx::mask_and_set(nibbles * to_sign, negative, nibbles * to_magnitude & magnitude);
      }
    } else {
      return ptx::fp16_from_e4m3(codes[2 * index + pair / 2], pair % 2);
    }
  }

  INLINE static u32 scaled(u32 pair, const u32* words, int group, int row) {
    if constexpr (holds_scales) {
      return ptx::multiply_pairs<Element>(pair, ptx::both(both_scales(words, group), row));
    } else if constexpr (splits_scales) {
      const float first = wide_scale(words, group, 0), second = wide_scale(words, group, 1);
      constexpr u32 upper_halves = 0x7632;
      const u32 high = __byte_perm(__float_as_uint(first), __float_as_uint(second), upper_halves);
      const u32 low = narrow<bf16>(first - half_of<bf16>(high, 0), second - half_of<bf16>(high, 1)).words[0];
      return ptx::multiply_add_pairs<bf16>(pair, ptx::both(high, row), ptx::multiply_pairs<bf16>(pair, ptx::both(low, row)));
    } else {
      const float scale = wide_scale(words, group, row);
      return narrow<Element>(half_of<fp16>(pair, 0) * scale, half_of<fp16>(pair, 1) * scale).words[0];
    }
  }

  template <class Half> INLINE static float half_of(u32 pair, int half) { return widen(Half{ptx::half_of(pair, half)}); }

  // Those of a group in the two rows: as elements if they can be, and e8m0 as bf16.
  INLINE static u32 both_scales(const u32* words, int group) {
    if constexpr (is_same<Scale, e8m0>) {
      // Code 0 is a subnormal. Code 255 arrives as infinity, and a product with 0 turns only that into NaN.
      constexpr u32 of_code_0 = in_both_halves(1 << (mantissa_bits<bf16> - 1));
      const u32 powers = ptx::larger_bf16_pairs(as_exponents(words, group), of_code_0);
      return ptx::multiply_add_pairs<bf16>(powers, 0, powers);
    } else if constexpr (is_same<Scale, e4m3>) {
      const u32 pair = ptx::fp16_from_e4m3(words[group / 2], group % 2);
      return is_bf16 ? narrow<bf16>(half_of<fp16>(pair, 0), half_of<fp16>(pair, 1)).words[0] : pair;
    } else {
      return words[group];
    }
  }

  // The same, times `e2m1_lack`. An e4m3 scale has no room for all of that, and defers the rest.
  INLINE static u32 folded(const u32* words, int group) {
    if constexpr (is_same<Scale, e8m0>) return as_exponents(words, group) + (e2m1_lack - one);
    constexpr u32 undeferred = pair_of_powers<Exact, lacking_exponent - deferred_exponent>;
    return ptx::multiply_pairs<Element>(both_scales(words, group), undeferred);
  }

  // A group's two e8m0 bytes, each in the exponent field of a bf16.
  INLINE static u32 as_exponents(const u32* words, int group) {
    return __byte_perm(words[0], 0, group ? 0x4342 : 0x4140) << mantissa_bits<bf16>;
  }

  INLINE static float wide_scale(const u32* words, int group, int row) {
    if constexpr (is_same<Scale, fp32>) return __uint_as_float(words[2 * group + row]);
    return half_of<Either<is_same<Scale, fp16>, fp16, bf16>>(both_scales(words, group), row);
  }
};

// NVFP4's multiplier and divisor. Its codes times its scales are exact, so these are left for the sums.
struct Factors {
  static constexpr bool present = factor_run.spans > 0;
  float multiplier, divisor;

  INLINE void read(SharedAddress piece) {
    if constexpr (present) {
      multiplier = __uint_as_float(ptx::load_shared<u32>(piece + factor_run.offset));
      divisor = __uint_as_float(ptx::load_shared<u32>(piece + factor_run.offset + vector_bytes));
    }
  }

  template <int count> INLINE void apply(float* sums) const {
    if constexpr (present) {
      const float factor = multiplier / divisor * float(1 << deferred_exponent);
      for_each_index<0, count>([&]<int index>() { sums[index] *= factor; });
    }
  }
};
