// Checksums of stretches of a buffer. One thread block takes each stretch.
#include "../runtime/kernel.cuh"

struct Stretch {
  i64 offset, length;  // The host has checked that it lies inside the buffer.
};

struct ChecksumJob {
  const u8* data;
  const Stretch* stretches;
  u32* sums;
};

// A CRC is a polynomial over GF(2), with x^0 in the top bit.
constexpr u32 CASTAGNOLI = 0x82F63B78;
constexpr u32 ONE = 1u << 31;

__device__ inline u32 times_x(u32 a) { return a >> 1 ^ (a & 1 ? CASTAGNOLI : 0); }

__device__ inline u32 times(u32 a, u32 b) {
  u32 product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= a & ONE ? b : 0;
  return product;
}

// What a CRC becomes over `count` more bytes of zero.
__device__ inline u32 skip(u32 crc, i64 count) {
  for (u32 power = ONE >> 8; count; count >>= 1, power = times(power, power))
    if (count & 1) crc = times(crc, power);
  return crc;
}

// A CRC is linear, so each thread takes a share as if all the other bytes were zero.
extern "C" __global__ void __launch_bounds__(THREADS) crc32c(const ChecksumJob job) {
  __shared__ u32 table[256], shares[THREADS];
  for (int byte = threadIdx.x; byte < 256; byte += THREADS) {
    u32 entry = byte;
    for (int bit = 0; bit < 8; ++bit) entry = times_x(entry);
    table[byte] = entry;
  }
  __syncthreads();

  const Stretch stretch = job.stretches[blockIdx.x];
  const u8* data = job.data + stretch.offset;
  const i64 share = (stretch.length + THREADS - 1) / THREADS;
  const i64 start = min(share * threadIdx.x, stretch.length);
  const i64 stop = min(start + share, stretch.length);
  u32 crc = threadIdx.x == 0 ? ~0u : 0;
  for (i64 i = start; i < stop; ++i) crc = table[(crc ^ data[i]) & 0xFF] ^ crc >> 8;
  shares[threadIdx.x] = skip(crc, stretch.length - stop);
  __syncthreads();

  if (threadIdx.x == 0) {
    u32 total = ~0u;
    for (u32 part : shares) total ^= part;
    job.sums[blockIdx.x] = total;
  }
}

constexpr u64 ADLER_MODULUS = 65521;

__device__ inline u32 swap_pair(u32 bytes) { return bytes >> 8 | (bytes & 0xFF) << 8; }

// The sums cannot overflow for a stretch of under 256 MiB.
extern "C" __global__ void __launch_bounds__(THREADS) adler32(const ChecksumJob job) {
  __shared__ u64 plain[THREADS], weighted[THREADS];
  const Stretch stretch = job.stretches[blockIdx.x];
  u64 a = 0, b = 0;
  for (i64 i = threadIdx.x; i < stretch.length; i += THREADS) {
    a += job.data[stretch.offset + i];
    b += job.data[stretch.offset + i] * static_cast<u64>(stretch.length - i);
  }
  plain[threadIdx.x] = a;
  weighted[threadIdx.x] = b;
  __syncthreads();

  if (threadIdx.x == 0) {
    a = 1, b = stretch.length;
    for (int thread = 0; thread < THREADS; ++thread) a += plain[thread], b += weighted[thread];
    job.sums[blockIdx.x] = swap_pair(a % ADLER_MODULUS) << 16 | swap_pair(b % ADLER_MODULUS);
  }
}
