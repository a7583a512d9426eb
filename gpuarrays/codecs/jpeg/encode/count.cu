// Stage 2: counts the symbols in each part. One thread for each 8x8 block.
#include "job.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) count_symbols(const Job job) {
  __shared__ u32 counts[TABLES * SYMBOLS];
  if (!job.is_kept[blockIdx.x]) return;
  for (int i = threadIdx.x; i < TABLES * SYMBOLS; i += THREADS) counts[i] = 0;
  __syncthreads();
  for (u32 block = job.first_block() + threadIdx.x; block < job.end_block(); block += THREADS)
    job.for_each_token(block, [&](int index, Token) { atomicAdd(counts + index, 1u); });
  __syncthreads();
  for (int i = threadIdx.x; i < TABLES * SYMBOLS; i += THREADS)
    job.parts[job.part()].counts[i] = counts[i];
}
