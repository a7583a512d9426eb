// Checksums of stretches of a buffer. One thread block takes each stretch.
#include "checksums.cuh"
#include "stretch.cuh"

struct ChecksumJob {
  const u8* data;
  const Stretch* stretches;
  u32* sums;
};

extern "C" __global__ void __launch_bounds__(THREADS) crc32c(const ChecksumJob job) {
  const Stretch stretch = job.stretches[blockIdx.x];
  const u32 sum = Crc32c::of(job.data + stretch.offset, stretch.length);
  if (threadIdx.x == 0) job.sums[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) crc32(const ChecksumJob job) {
  const Stretch stretch = job.stretches[blockIdx.x];
  const u32 sum = Crc32::of(job.data + stretch.offset, stretch.length);
  if (threadIdx.x == 0) job.sums[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) adler32(const ChecksumJob job) {
  const Stretch stretch = job.stretches[blockIdx.x];
  const u32 sum = adler32_of(job.data + stretch.offset, stretch.length);
  if (threadIdx.x == 0) job.sums[blockIdx.x] = sum;
}
