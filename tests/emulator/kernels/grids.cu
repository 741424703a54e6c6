// Kernels for the order in which blocks run, and for what a launch counts. `data` has 1024 words.
#include "wrappers.cuh"

// Each block waits for the next one's sums, adds to them, and publishes its own. `data` is flags, then sums.
KERNEL chain(u32* data, int fences, int barriers) {
  u32 *flags = data, *sums = data + 128, sum = threadIdx.x;
  if (blockIdx.x + 1 < gridDim.x) {
    for (u32 ready = threadIdx.x; !ready; __nanosleep(20)) {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(ready) : "l"(flags + blockIdx.x + 1) : "memory");
    }
    __syncthreads();
    sum += sums[128 * (blockIdx.x + 1) + threadIdx.x];
  }
  sums[128 * blockIdx.x + threadIdx.x] = sum;
  if (barriers) __syncthreads();
  if (threadIdx.x == 0) {
    if (fences) __threadfence();
    atomicAdd(flags + blockIdx.x, 1);
  }
}

KERNEL strided(u32* data, u32 stride) {
  __shared__ u32 tile[128 * 33];
  tile[threadIdx.x * stride] = data[threadIdx.x];  // the strided store
  __syncwarp();
  data[threadIdx.x % 2] = tile[threadIdx.x / 32 * 32 * stride];
}

KERNEL finishing_order(u32* data) { data[1 + atomicAdd(data, 1)] = blockIdx.x; }
