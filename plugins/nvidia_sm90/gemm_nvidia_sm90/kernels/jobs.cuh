// Which part of the product a block works on. A job is one tile for each block of a cluster, over a range of K.
#pragma once
#include "arguments.cuh"

// A block's place in its cluster.
struct Rank {
  int m, n, k;

  INLINE static Rank own() {
    const u32 rank = cluster_blocks > 1 ? ptx::cluster_rank() : 0;
    return {int(rank % cluster_m), int(rank / cluster_m % cluster_n), int(rank / (cluster_m * cluster_n))};
  }

  INLINE u32 index() const { return m + cluster_m * (n + cluster_n * k); }

  // Masks of the blocks, this one included, that take the same rows of A, and the same columns of B.
  INLINE u16 sharing_a() const {
    u32 mask = 0;
#pragma unroll
    for (int other = 0; other < cluster_n; ++other) mask |= 1 << Rank{m, other, k}.index();
    return mask;
  }
  INLINE u16 sharing_b() const { return ((1 << cluster_m) - 1) << Rank{0, n, k}.index(); }
};

INLINE u32 first_job() { return blockIdx.x / cluster_blocks; }

// One block's tile. It may lie beyond the edge of D, and must still load its shares for its peers.
struct Tile {
  int row = 0, column = 0;
  int batch[2] = {};
  int end_token = 0;  // of its expert

  Tile() = default;
  INLINE Tile(const Arguments& arguments, Rank rank, u32 job) {
    if constexpr (grouped) {
      const ExpertTile at = arguments.experts.locate<token_stride>(job);
      row = (tokens_along_n ? at.across * cluster_m * tile_m : at.token) + rank.m * tile_m;
      column = (tokens_along_n ? at.token : at.across * cluster_n * tile_columns) + rank.n * tile_columns;
      batch[0] = at.expert, end_token = at.end_token;
    } else {
      const TilePosition at = arguments.schedule.locate(stream_k ? arguments.last_wave.tile(job) : job);
      row = (at.row * cluster_m + rank.m) * tile_m;
      column = (at.column * cluster_n + rank.n) * tile_columns;
      batch[0] = at.batch[0], batch[1] = at.batch[1];
    }
  }

  // Nothing of this tile may be written beyond it.
  INLINE Extent extent(const EpilogueArguments& d) const {
    return {grouped && !tokens_along_n ? end_token : d.m, grouped && tokens_along_n ? end_token : d.n};
  }

  // Where TMA finds a place in the tile, in a matrix that has D's rows. Experts share one such matrix.
  INLINE BoxOrigin origin(int down, int right) const {
    const int matrix[2] = {grouped ? 0 : batch[0], batch[1]};
    return slice_origin(row + down, column + right, matrix);
  }

  // The formula, at a place in the tile.
  INLINE Epilogue epilogue(const Arguments& arguments, int down, int right) const {
    return {arguments.epilogue, batch, row + down, column + right, extent(arguments.epilogue)};
  }
};

// Calls `multiply`, and returns the job's tile. Locating a tile takes time. A block with one small tile has that time to
// spare before its first stage arrives, and has the registers to keep the result in, so it does that first. The
// shuffles stop ptxas from putting it off. Any other block locates its tile afterwards.
template <class Multiply> INLINE Tile tile_around(const Arguments& arguments, Rank rank, u32 job, Multiply multiply) {
  constexpr int most_sums_of_small_tile = 96;  // in each thread
  constexpr bool finds_it_first = !persistent && strips * groups * 4 <= most_sums_of_small_tile;
  if constexpr (!finds_it_first) multiply();
  Tile tile(arguments, rank, job);
  if constexpr (finds_it_first) {
    tile.row = ptx::uniform(tile.row), tile.column = ptx::uniform(tile.column);
    tile.batch[0] = ptx::uniform(tile.batch[0]), tile.batch[1] = ptx::uniform(tile.batch[1]);
    multiply();
  }
  return tile;
}

// The steps of K that a block multiplies in one job. Each fills one stage, so true fp32 has `limbs` times the host's count.
struct Range : KRange {
  INLINE Range(const Arguments& arguments, Rank rank, u32 job) {
    if constexpr (tokens_along_k) {
      first = 0, steps = arguments.experts.tokens_of(Tile(arguments, rank, job).batch[0]).steps(slabs * PanelA::slab_k);
      return;
    }
    const bool in_parts = !persistent && arguments.ranges.parts > 1;
    KRange::operator=(arguments.ranges.at((in_parts ? Tile(arguments, rank, job).batch[0] * split : 0) + rank.k));
    if (const LastWave& wave = arguments.last_wave; stream_k && wave.is_piece(job)) {
      const int piece = wave.piece(job).number;
      first = piece * wave.piece_steps;
      steps = piece == wave.pieces - 1 ? arguments.ranges.steps - first : wave.piece_steps;
    }
    first *= limbs, steps *= limbs;
  }
};

// Calls `work` with the number of each of this block's jobs.
template <class Work> INLINE void for_each_job(const Arguments& arguments, Work work) {
  const u32 clusters = gridDim.x / cluster_blocks;
  const u32 jobs = grouped ? arguments.experts.jobs() : arguments.last_wave.jobs;
  u32 job = first_job();
  if (grouped && job >= jobs) return;
  do {
    work(job);
    job = stream_k ? arguments.last_wave.after(job, clusters) : job + clusters;
  } while (persistent && job < jobs);
}
