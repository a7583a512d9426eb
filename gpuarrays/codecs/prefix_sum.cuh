// Sums across the threads of a block.
#pragma once
#include "../runtime/kernel.cuh"

struct PrefixSum {
  u32 before;  // Over the threads before this one.
  u32 total;
};

// Every thread of the block has to call this.
__device__ inline PrefixSum prefix_sum(u32 value) {
  __shared__ u32 warp_totals[WARPS];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  u32 inclusive = value;
  for (int step = 1; step < WARP; step *= 2) {
    const u32 lower = __shfl_up_sync(~0u, inclusive, step);
    if (lane >= step) inclusive += lower;
  }
  if (lane == WARP - 1) warp_totals[warp] = inclusive;
  __syncthreads();
  PrefixSum sum = {inclusive - value, 0};
  for (int other = 0; other < WARPS; ++other) {
    if (other < warp) sum.before += warp_totals[other];
    sum.total += warp_totals[other];
  }
  __syncthreads();
  return sum;
}
