// Working out again, in fp64, the sums of limbs that are not finite. The other sums keep their bits, so no element
// depends on another's data.
#pragma once
#include "limbs.cuh"
#include "ptx/mma_fp64.cuh"
#include "ptx/threads.cuh"

// For a warp that holds its sums as mma.sync and wgmma leave them: in strips of 16 rows, each of groups of 8 columns.
// A patch is four groups of a strip.
template <int strips, int groups, int strip_spacing> struct Repair {
  using Sums = float[strips][4 * groups];

  const Originals& originals;
  const int (&batch)[2];
  int row, column;  // of the warp's first sum
  int m, n;         // of D
  Terms terms;      // that the sums cover

  INLINE void mend(Sums& sums) const {
#pragma unroll 1
    for (u32 left = __reduce_or_sync(~0u, spoilt_patches(sums)); left; left &= left - 1) {
      const int patch = __ffs(left) - 1;
      float mended[patch_sums];
      multiply(mended, row + patch % strips * strip_spacing, column + patch / strips * patch_groups * 8);
      for_each_index<0, patches>([&]<int own>() {
        if (own != patch) return;
        for_each_sum_of<own>(sums, [&](float& sum, int index) { sum = is_finite(sum) ? sum : mended[index]; });
      });
    }
  }

 private:
  static constexpr int patch_groups = 4, patch_sums = 4 * patch_groups, patches = strips * ceil_div(groups, patch_groups);
  static_assert(patches <= 32);

  template <int patch, class Visit> INLINE static void for_each_sum_of(Sums& sums, Visit visit) {
    constexpr int first = patch / strips * patch_sums;
    for_each_index<first, smaller(first + patch_sums, 4 * groups)>([&]<int i>() { visit(sums[patch % strips][i], i - first); });
  }

  // A bit for each in which this lane has a sum to mend. Beyond D, a sum is made of whatever shared memory held.
  INLINE u32 spoilt_patches(Sums& sums) const {
    const int rows_left = m - row - ptx::lane() / 4, columns_left = n - column - ptx::lane() % 4 * 2;
    u32 mask = 0;
    for_each_index<0, patches>([&]<int patch>() {
      constexpr int down = patch % strips * strip_spacing, right = patch / strips * patch_groups * 8;
      float zeros[2] = {};  // for each row. An infinity or a NaN turns it to NaN
      for_each_sum_of<patch>(sums, [&](float sum, int index) {
        float& zero = zeros[index / 2 % 2];
        zero = right + index / 4 * 8 + index % 2 < columns_left ? fmaf(sum, 0.0f, zero) : zero;
      });
      mask |= u32(!is_finite((down < rows_left ? zeros[0] : 0) + (down + 8 < rows_left ? zeros[1] : 0))) << patch;
    });
    return mask;
  }

  // A line beyond the edge only reaches sums beyond D, so the last line stands in for it.
  INLINE void multiply(float (&mended)[patch_sums], int first_row, int first_column) const {
    const float *a[2], *b[patch_groups];
    for_each_index<0, 2>([&]<int i>() { a[i] = line_of(originals.a, first_row + 8 * i, m); });
    for_each_index<0, patch_groups>([&]<int i>() { b[i] = line_of(originals.b, first_column + 8 * i, n); });
    double wide[patch_groups][4] = {};
#pragma unroll 2
    for (int first = terms.first; first < terms.end; first += 8) {
      const auto term = [&](const Strided& factor, const float* line, int half) -> double {
        const int k = first + 4 * half + ptx::lane() % 4;
        return k < terms.end ? line[k * factor.column_stride] : 0.0f;
      };
      double of_a[4], of_b[patch_groups][2];
      for_each_index<0, 4>([&]<int i>() { of_a[i] = term(originals.a, a[i % 2], i / 2); });
      for_each_index<0, 2 * patch_groups>([&]<int i>() { of_b[i / 2][i % 2] = term(originals.b, b[i / 2], i % 2); });
      for_each_index<0, patch_groups>([&]<int i>() { ptx::mma(wide[i], of_a, of_b[i]); });
    }
    for_each_index<0, patch_sums>([&]<int i>() { mended[i] = float(wide[i / 4][i % 4]); });
  }

  // The lane's own of eight lines.
  INLINE const float* line_of(const Strided& factor, int first, int lines) const {
    return factor.matrix<const float>(batch) + min(first + ptx::lane() / 4, lines - 1) * factor.row_stride;
  }
};
