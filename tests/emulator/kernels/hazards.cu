// Each kernel is right as it stands, and has one fault when `faulty` is set. `data` has 1024 words.
#include "wrappers.cuh"

#define CASE(name) KERNEL name(u32* data, int faulty)
#define LEADER if (threadIdx.x == 0)

// ---- Races between threads

CASE(read_after_write) {
  __shared__ u32 tile[128];
  tile[threadIdx.x] = threadIdx.x;  // the earlier write
  if (!faulty) __syncthreads();
  data[threadIdx.x] = tile[127 - threadIdx.x];  // the racing read
}

CASE(write_after_read) {
  __shared__ u32 tile[128];
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = data[threadIdx.x] + round;
    __syncthreads();
    data[128 * (round + 1) + threadIdx.x] = tile[127 - threadIdx.x];
    if (!faulty) __syncthreads();
  }
}

// Warps that write the same value do no harm.
CASE(write_after_write) {
  __shared__ u32 word;
  word = faulty ? threadIdx.x / 32 : 7;
  __syncthreads();
  data[threadIdx.x] = word;
}

// Warps share each word, but no byte.
CASE(neighbouring_bytes) {
  __shared__ u8 bytes[128];
  const u32 own = threadIdx.x % 32 * 4 + threadIdx.x / 32;
  bytes[own] = threadIdx.x;
  data[threadIdx.x] = bytes[own ^ faulty];
}

CASE(lane_reads_lane) {
  __shared__ u32 tile[128];
  tile[threadIdx.x] = threadIdx.x;
  if (!faulty) __syncwarp();
  data[threadIdx.x] = tile[threadIdx.x ^ 1];
}

CASE(lane_overwrites_lane) {
  __shared__ u32 tile[128];
  for (int round = 0; round < 2; ++round) {
    tile[threadIdx.x] = data[threadIdx.x] + round;
    __syncwarp();
    data[128 * (round + 1) + threadIdx.x] = tile[threadIdx.x ^ 1];
    if (!faulty) __syncwarp();
  }
}

CASE(volatile_data) {
  __shared__ volatile u32 tile[128];
  tile[threadIdx.x] = threadIdx.x;
  if (!faulty) __syncthreads();
  data[threadIdx.x] = tile[127 - threadIdx.x];
}

CASE(read_among_atomics) {
  __shared__ u32 count;
  LEADER count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  if (!faulty) __syncthreads();
  LEADER data[0] = count;
}

CASE(shared_flag) {
  __shared__ u32 flag, word;
  LEADER flag = 0;
  __syncthreads();
  if (threadIdx.x == 127) {
    word = data[1];
    if (faulty) PTX("st.relaxed.cta.shared.u32 [%0], 1;", "r"(shared(&flag)));
    else PTX("st.release.cta.shared.u32 [%0], 1;", "r"(shared(&flag)));
  }
  LEADER {
    for (u32 ready = 0; !ready;) asm volatile("ld.acquire.cta.u32 %0, [%1];" : "=r"(ready) : "l"(&flag) : "memory");
    data[0] = word;
  }
}

CASE(barrier_without_the_writer) {
  __shared__ u32 word;
  LEADER word = data[1];
  if (threadIdx.x >= 32 || !faulty) PTX("bar.sync 1, %0;", "r"(faulty ? 96 : 128));
  if (threadIdx.x == 127) data[0] = word;
}

// ---- Asynchronous copies

CASE(cp_async_wait) {
  __shared__ u32 tile[2][128];
  for (int group = 0; group < 2; ++group) {
    PTX("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;",
        "r"(shared(&tile[group][threadIdx.x])), "l"(data + threadIdx.x));
  }
  PTX("cp.async.wait_group 1;");
  data[128 + threadIdx.x] = tile[faulty][threadIdx.x];
}

CASE(cp_async_arrival) {
  __shared__ u32 tile[128];
  __shared__ u64 full;
  init_together(full, 128);
  PTX("cp.async.ca.shared.global [%0], [%1], 4;", "r"(shared(&tile[threadIdx.x])), "l"(data + threadIdx.x));
  if (faulty) arrive(full); else PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(shared(&full)));
  wait(full);
  data[128 + threadIdx.x] = tile[127 - threadIdx.x];
}

struct Stage {
  alignas(128) u32 tile[128];
  u64 full;

  void load(const u32* from, u32 expected = sizeof tile) {
    expect(full, expected);
    bulk_load(tile, from, sizeof tile, full);
  }
};

// The reader is not the issuer, which does wait.
CASE(bulk_load_wait) {
  __shared__ Stage stage;
  init_together(stage.full, 1);
  LEADER stage.load(data);
  if (threadIdx.x < 32 || !faulty) wait(stage.full);
  PTX("{ .reg .b32 unused; ld.shared.b32 unused, [%0]; }", "r"(shared(&stage.tile[threadIdx.x])));
}

CASE(refill_after_read) {
  __shared__ Stage stage;
  init_together(stage.full, 1);
  for (int round = 0; round < 2; ++round) {
    LEADER stage.load(data);
    wait(stage.full, round);
    data[128 + threadIdx.x] = stage.tile[threadIdx.x];
    if (!faulty) proxy_fence();
    __syncthreads();
  }
}

// The fence may come after the barrier, but it must come between the write and the copy.
CASE(fence_before_store) {
  __shared__ Stage stage;
  if (faulty) proxy_fence();
  stage.tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  LEADER {
    if (!faulty) proxy_fence();
    bulk_store(data, stage.tile, 512);
    wait_for_bulk_reads<0>();
  }
}

CASE(reuse_while_storing) {
  __shared__ Stage stages[2];
  for (int round = 0; round < 3; ++round) {
    LEADER faulty ? wait_for_bulk_reads<2>() : wait_for_bulk_reads<1>();
    __syncthreads();
    stages[round % 2].tile[threadIdx.x] = round;
    proxy_fence();
    __syncthreads();
    LEADER bulk_store(data + 128 * round, stages[round % 2].tile, 512);
  }
  wait_for_bulk_reads<0>();
}

// ---- wgmma

struct Product {
  u32 address;
  float sums[4];

  Product(bool fenced = true, u32 filled = 512) {
    __shared__ __align__(1024) u32 operands[512];
    for (u32 at = threadIdx.x; at < filled; at += 128) operands[at] = 0;
    if (fenced) proxy_fence();
    __syncthreads();
    address = shared(operands);
  }

  void issue(int accumulate = 0) {
    const u64 descriptor = address >> 4 | 8ull << 16 | 16ull << 32;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;"
                 "  wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, p, 1, 1, 0, 0; }"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "l"(descriptor), "r"(accumulate) : "memory");
  }

  void whole(int accumulate = 0) { wgmma_fence(), issue(accumulate), wgmma_commit(), wgmma_wait<0>(); }
  void store(u32* data) { PTX("st.global.f32 [%0], %1;", "l"(data + threadIdx.x), "f"(sums[0])); }
};

CASE(accumulator_read) {
  Product product;
  wgmma_fence(), product.issue(), wgmma_commit();
  faulty ? wgmma_wait<1>() : wgmma_wait<0>();
  product.store(data);
}

CASE(accumulator_written) {
  Product product;
  wgmma_fence(), product.issue(), wgmma_commit();
  if (!faulty) wgmma_wait<0>();
  asm volatile("mov.f32 %0, 0f3F800000;" : "+f"(product.sums[0]));
  wgmma_wait<0>();
  product.store(data);
}

CASE(wgmma_commit_first) {
  Product product;
  wgmma_fence(), product.issue();
  if (!faulty) wgmma_commit();
  wgmma_wait<0>();
  product.store(data);
}

CASE(first_wgmma_fence) {
  Product product;
  if (!faulty) wgmma_fence();
  product.issue(), wgmma_commit(), wgmma_wait<0>();
}

CASE(later_wgmma_fence) {
  Product product;
  product.whole();
  product.store(data);
  if (!faulty) wgmma_fence();
  product.issue(), wgmma_commit(), wgmma_wait<0>();
}

CASE(operand_overwritten) {
  Product product;
  wgmma_fence(), product.issue(), wgmma_commit();
  if (!faulty) wgmma_wait<0>();
  __syncthreads();
  PTX("st.shared.u32 [%0], 1;", "r"(product.address + 4 * threadIdx.x));
  wgmma_wait<0>();
}

CASE(fence_before_wgmma) { Product(!faulty).whole(); }

// ---- Barriers

CASE(too_few_arrivals) {
  __shared__ u64 barrier;
  init_together(barrier, 128 + faulty);
  arrive(barrier);
  wait(barrier);
}

CASE(too_many_bytes) {
  __shared__ Stage stage;
  init_together(stage.full, 1);
  LEADER stage.load(data, 512 + 16 * faulty);
  wait(stage.full);
}

CASE(too_many_arrivals) {
  __shared__ u64 barrier;
  init_together(barrier, 32 - faulty);
  if (threadIdx.x < 32) arrive(barrier);
}

CASE(different_barriers) { PTX("bar.sync %0, 128;", "r"(1 + faulty * (threadIdx.x / 64))); }

CASE(divergent_shuffle) {
  if (threadIdx.x % 32 < 16) data[threadIdx.x] = __shfl_sync(faulty ? ~0u : 0xffff, threadIdx.x, 0);
  __syncthreads();
}

CASE(use_before_init) {
  __shared__ u64 barrier;
  LEADER init(barrier, 128);
  if (!faulty) __syncthreads();
  arrive(barrier);
}

CASE(barrier_overwritten) {
  __shared__ u64 words[2];
  init_together(words[0], 128);
  LEADER PTX("st.shared.u32 [%0], 0;", "r"(shared(&words[1]) - 4 * faulty));
  __syncthreads();
  arrive(words[0]);
}

// ---- Addresses and undefined data

CASE(global_overrun) { data[896 + threadIdx.x + faulty] = 1; }

CASE(shared_overrun) {
  extern __shared__ u32 dynamic[];
  PTX("st.shared.u32 [%0], 0;", "r"(shared(&dynamic[threadIdx.x + faulty])));
}

CASE(local_overrun) {
  u32 own[8];
  for (int i = 0; i < 8; ++i) own[i] = data[i];
  data[8] = own[data[9] + 7 + faulty];
}

CASE(bulk_overrun) {
  __shared__ Stage stage;
  init_together(stage.full, 1);
  LEADER stage.load(data + 896 + 4 * faulty);
  wait(stage.full);
}

CASE(misaligned_vector) { PTX("st.global.v2.u32 [%0], {1, 2};", "l"(data + 2 * threadIdx.x + faulty)); }

CASE(unwritten_shared) {
  __shared__ u32 tile[128];
  if (threadIdx.x < 128 - faulty) tile[threadIdx.x] = 1;
  __syncthreads();
  data[threadIdx.x] = 3 * tile[127 - threadIdx.x];
}

CASE(unwritten_staging) {
  __shared__ Stage stage;
  if (threadIdx.x < 128 - faulty) stage.tile[threadIdx.x] = 1;
  proxy_fence();
  __syncthreads();
  LEADER bulk_store(data, stage.tile, 512), wait_for_bulk_reads<0>();
}

// One half of a word is defined, and the kernel picks a half.
CASE(unwritten_half) {
  PTX("{ .reg .b16 unset, one; .reg .b32 word; mov.b16 one, 1; mov.b32 word, {one, unset};"
      "  shr.u32 word, word, %1; st.global.u16 [%0], word; }", "l"(data + threadIdx.x), "r"(16 * faulty));
}

CASE(unwritten_swap) {
  __shared__ u32 words[2];
  LEADER words[0] = 1;
  __syncthreads();
  LEADER atomicCAS(data, 0, words[faulty]);
}

CASE(branch_on_unwritten) {
  __shared__ u32 words[2];
  LEADER words[0] = 1;
  __syncthreads();
  if (words[faulty]) data[0] = 1;
}

CASE(unwritten_accumulator) {
  Product product;
  product.whole(faulty);
  product.store(data);
}

// Only the first 32 rows of A are written, so only the first two warps' sums mean anything.
CASE(unwritten_rows) {
  Product product(true, 256);
  product.whole();
  if (threadIdx.x < 64 + faulty) product.store(data);
}

// ---- Clusters of two blocks

CASE(exit_before_peer_reads) {
  __shared__ u32 tile[128];
  tile[threadIdx.x] = 1;
  cluster_sync();
  data[128 * blockIdx.x + threadIdx.x] = load_from_block(&tile[threadIdx.x], cluster_rank() ^ 1);
  if (!faulty) relaxed_cluster_sync();
}

CASE(exit_before_peer_arrives) {
  __shared__ u64 barrier;
  init_together(barrier, 1);
  relaxed_cluster_sync();
  LEADER PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(in_block(&barrier, cluster_rank() ^ 1)));
  if (!faulty) wait(barrier);
}

CASE(exit_while_storing) {
  __shared__ Stage stage;
  stage.tile[threadIdx.x] = 1;
  proxy_fence();
  __syncthreads();
  LEADER bulk_store(data, stage.tile, 512);
  if (!faulty) wait_for_bulk_reads<0>();
}

CASE(relaxed_publication) {
  __shared__ u32 tile[128];
  tile[threadIdx.x] = 1;
  if (!faulty) PTX("fence.acq_rel.cluster;");
  relaxed_cluster_sync();
  data[128 * blockIdx.x + threadIdx.x] = load_from_block(&tile[threadIdx.x], cluster_rank() ^ 1);
  relaxed_cluster_sync();
}

CASE(publication_at_block_scope) {
  __shared__ u32 word;
  __shared__ u64 barrier;
  init_together(barrier, 1);
  relaxed_cluster_sync();
  LEADER {
    const u32 remote = in_block(&barrier, cluster_rank() ^ 1);
    word = 1;
    if (faulty) PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];", "r"(remote));
    else PTX("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];", "r"(remote));
    wait(barrier);
    data[blockIdx.x] = load_from_block(&word, cluster_rank() ^ 1);
  }
  relaxed_cluster_sync();
}

// ---- The register budget, and traps

// 384 threads start with 168 registers each.
KERNEL __launch_bounds__(384, 1) register_budget(u32* data, int faulty) {
  if (threadIdx.x < 128) {
    if (faulty) PTX("setmaxnreg.dec.sync.aligned.u32 48;"); else PTX("setmaxnreg.dec.sync.aligned.u32 40;");
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 232;");
  }
}

CASE(traps) {
  if (faulty) __trap();
}
