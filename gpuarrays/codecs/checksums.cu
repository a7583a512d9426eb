// Checksums of stretches of a buffer. One thread block takes each stretch.
#include "checksums.cuh"
#include "stretch.cuh"

struct ChecksumJob {
  u8* data;
  const Stretch* stretches;
  u8* sums;  // Or null, to put each right after its stretch.
};

template <class SumOf>
__device__ void sum_stretch(const ChecksumJob& job, SumOf sum_of) {
  const Stretch stretch = job.stretches[blockIdx.x];
  const u32 sum = sum_of(job.data + stretch.offset, stretch.length);
  u8* out = job.sums ? job.sums + 4ll * blockIdx.x : job.data + stretch.offset + stretch.length;
  if (threadIdx.x < 4) out[threadIdx.x] = sum >> 8 * threadIdx.x;
}

extern "C" __global__ void __launch_bounds__(THREADS) crc32c(const ChecksumJob job) {
  sum_stretch(job, Crc32c::of);
}

extern "C" __global__ void __launch_bounds__(THREADS) crc32(const ChecksumJob job) {
  sum_stretch(job, Crc32::of);
}

extern "C" __global__ void __launch_bounds__(THREADS) adler32(const ChecksumJob job) {
  sum_stretch(job, adler32_of);
}
