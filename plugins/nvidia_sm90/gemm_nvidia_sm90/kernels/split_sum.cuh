// Adding up a tile whose K is split over the blocks of a cluster, always in the order of their ranks.
//
// Each block owns a run of the quads, and has an inbox for them in its shared memory. Every thread sends each of its
// quads to the owner's inbox, and the owner's `arrived` barrier counts the bytes. A small inbox follows the ring, and a
// large one takes its place. Each team of a block sends its own sums.
#pragma once
#include "direct_output.cuh"

struct SplitSum {
  static constexpr int run = ceil_div(quads, split);
  static constexpr int senders = split * teams, team_threads = consumer_threads / teams;
  static constexpr int quad_bytes = team_threads * vector_bytes;      // over all threads
  static constexpr int quad_pitch = quad_bytes + 4 * vector_bytes;    // neighbouring quads on different banks
  static constexpr int inbox_offset = GEMM_INBOX_OFFSET;
  static_assert(split == 1 || inbox_offset + senders * run * quad_pitch <= barriers_offset);

  ptx::Mbarrier arrived;
  Rank rank;

  INLINE void init() const {
    arrived.init(1);
    arrived.arrive_expecting(own_quads() * (teams > 1 ? senders : split - 1) * quad_bytes);
  }

  // The producer's warps take part in the cluster's barrier, and bound the consumers' wait.
  INLINE void watch() const {
    meet();
    arrived.wait_bounded(0);
  }

  INLINE void send(const Sums& sums, Consumer consumer) const {
    meet();
#pragma unroll
    for (int turn = 0; turn < run; ++turn) {
#pragma unroll
      for (int owner = 0; owner < split; ++owner) {
        const int quad = owner * run + turn;
        if (quad >= quads) continue;
        const uint4 bits = as_bits(quad_of(sums, quad));
        const SharedAddress to = slot(rank.k * teams + consumer.team, turn, thread());
        if (teams == 1 && owner == rank.k) {
          ptx::store_shared(to, bits);
        } else {
          ptx::store_in_block(Rank{rank.m, rank.n, owner}.index(), to, bits, arrived);
        }
      }
    }
  }

  // A warp finishes its own rows. Its lanes take the quads in the order in which they lie in D, so that each
  // store covers few cache lines.
  INLINE void sum_and_write(const Arguments& arguments, Consumer consumer, const Tile& tile) const {
    __syncwarp();
    arrived.wait(0);
#pragma unroll 4
    for (int round = 0; round < run; ++round) {
      // The warp has 8 rows of `run` groups to finish, and each round takes the next 8 of those, along the rows.
      const int position = round * matrix_side + ptx::lane() / row_lanes;
      // Which quad of the run this lane takes, and which lane of the senders' warps held it.
      const int turn = GEMM_COLUMN_MAJOR_OUTPUT ? round : position % run;
      const int lane = GEMM_COLUMN_MAJOR_OUTPUT ? ptx::lane() : position / run * row_lanes + ptx::lane() % row_lanes;
      if (turn >= own_quads() || round % teams != consumer.team) continue;
      Sum four[4] = {};
#pragma unroll
      for (int sender = 0; sender < senders; ++sender) {
        add_bits(four, ptx::load_shared<uint4>(slot(sender, turn, thread() - ptx::lane() + lane)));
      }
      const int quad = rank.k * run + turn;
      write_quad(arguments, tile, consumer.row(quad / groups, lane), consumer.column(quad % groups), four);
    }
  }

 private:
  INLINE static int thread() { return teams > 1 ? threadIdx.x % team_threads : threadIdx.x; }
  INLINE int own_quads() const { return max(0, min(run, quads - rank.k * run)); }

  // After this, every inbox of the cluster is free.
  INLINE static void meet() {
    if constexpr (inbox_offset == 0) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

  INLINE static SharedAddress slot(int sender, int turn, int thread) {
    return shared_base() + inbox_offset + (sender * run + turn) * quad_pitch + thread * vector_bytes;
  }
};
