// A warp's tile in true fp32, on the tensor cores. The ring holds fp32, as for TF32, and each warp splits its own
// fragments into the limbs of `limbs.cuh`, so there is no launch ahead and no scratch memory.
//
// A slice is 16 terms. The tensor cores sum each slice afresh, and it is then added in fp32. A lane's pairs of terms
// are 4 apart, in A and in B alike.
#pragma once
#include "mma_fragments.cuh"
#include "repair.cuh"

// Sixteen lines of a slice, as `ptx::mma` takes them.
struct LimbBlock {
  u32 limbs[limb_count][4];

  // Each is one half of the slice, as `MmaFragments` loads it for TF32. Its words `spacing` apart are of one line.
  template <int spacing> INLINE void split(const u32 (&first)[4], const u32 (&second)[4]) {
    for_each_index<0, 4>([&]<int word>() {
      constexpr int line = spacing == 2 ? word % 2 : word / 2 * 2;
      const u32* const from = (spacing == 2 ? word / 2 : word % 2) ? second : first;
      float2 pair = {__uint_as_float(from[line]) * limb_scale, __uint_as_float(from[line + spacing]) * limb_scale};
      for_each_index<0, limb_count>([&]<int limb>() { limbs[limb][word] = take_limb(pair.x, pair.y); });
    });
  }
};

class Core : public MmaSums {
 public:
  static constexpr int slices = step_k / (2 * slice_k), copying_slices = slices - 1;
  static_assert(slices == 2 && halves == 1);

  INLINE explicit Core(const Arguments&) {}

  template <int slice> INLINE void load(SharedAddress stage) {
    for_each_index<2 * slice, 2 * slice + 2>([&]<int half>() { a[slice].load<half>(stage), b[slice].load<half>(stage); });
  }

  template <int slice> INLINE void multiply() {
    LimbBlock of_b[blocks_n / 2];
    for_each_index<0, blocks_n / 2>([&]<int n>() { of_b[n].split<1>(b[slice].words[0][n], b[slice].words[1][n]); });
    for_each_index<0, blocks_m>([&]<int m>() {
      LimbBlock of_a;
      of_a.split<2>(a[slice].words[0][m], a[slice].words[1][m]);
      float run[blocks_n][4] = {};
      for_each_index<0, limb_products * blocks_n>([&]<int index>() {
        constexpr int n = index % blocks_n;
        constexpr LimbPair pair = limb_pairs[index / blocks_n];
        ptx::mma(run[n], of_a.limbs[pair.a], &of_b[n / 2].limbs[pair.b][n % 2 * 2]);
      });
      for_each_index<0, 4 * blocks_n>([&]<int i>() {
        sums[m][i / 4][i % 4] = fmaf(run[i / 4][i % 4], limb_product_scale, sums[m][i / 4][i % 4]);
      });
    });
  }

  // Works out again, from the original A and B, any sum whose limbs overflowed.
  INLINE void finish(const Arguments& arguments) {
    const Tile tile(arguments);
    const KRange range = tile.range(arguments);
    const Terms terms{range.first * step_k, min((range.first + range.steps) * step_k, arguments.k)};
    using Own = Repair<blocks_m, blocks_n, 16>;
    Own{arguments.originals, tile.batch, tile.row + warp_row(), tile.column + warp_column(), arguments.epilogue.m,
        arguments.epilogue.n, terms}.mend(reinterpret_cast<Own::Sums&>(sums));
  }

 private:
  using FragmentsA = MmaFragments<PanelA, warp_m, true>;
  using FragmentsB = MmaFragments<PanelB, warp_n, false>;
  FragmentsA a[slices] = {FragmentsA(warp_row()), FragmentsA(warp_row())};
  FragmentsB b[slices] = {FragmentsB(warp_column()), FragmentsB(warp_column())};
};
