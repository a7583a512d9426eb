// Checksums that a thread block computes together. Every thread gets the result.
#pragma once
#include "../runtime/kernel.cuh"

// A CRC is a polynomial over GF(2), with x^0 in the top bit.
template <u32 POLYNOMIAL>
struct Crc {
  static constexpr u32 ONE = 1u << 31;

  __device__ static u32 times_x(u32 a) { return a >> 1 ^ (a & 1 ? POLYNOMIAL : 0); }

  __device__ static u32 times(u32 a, u32 b) {
    u32 product = 0;
    for (; a; a <<= 1, b = times_x(b)) product ^= a & ONE ? b : 0;
    return product;
  }

  // What a CRC becomes over `count` more bytes of zero.
  __device__ static u32 skip(u32 crc, i64 count) {
    for (u32 power = ONE >> 8; count; count >>= 1, power = times(power, power))
      if (count & 1) crc = times(crc, power);
    return crc;
  }

  // A CRC is linear, so each thread takes a share as if all the other bytes were zero.
  __device__ static u32 of(const u8* data, i64 length) {
    __shared__ u32 table[256], total;
    __syncthreads();
    for (int byte = threadIdx.x; byte < 256; byte += THREADS) {
      u32 entry = byte;
      for (int bit = 0; bit < 8; ++bit) entry = times_x(entry);
      table[byte] = entry;
    }
    if (threadIdx.x == 0) total = ~0u;
    __syncthreads();

    const i64 share = (length + THREADS - 1) / THREADS;
    i64 at = min(share * threadIdx.x, length);
    const i64 stop = min(at + share, length);
    u32 crc = threadIdx.x == 0 ? ~0u : 0;
    const auto add = [&](u32 bytes, int count) {
      for (crc ^= bytes; count--;) crc = table[crc & 0xFF] ^ crc >> 8;
    };
    while (at < stop && reinterpret_cast<u64>(data + at) % 16) add(data[at++], 1);
    for (; at + 16 <= stop; at += 16) {
      const uint4 words = *reinterpret_cast<const uint4*>(data + at);
      add(words.x, 4), add(words.y, 4), add(words.z, 4), add(words.w, 4);
    }
    while (at < stop) add(data[at++], 1);
    atomicXor(&total, skip(crc, length - stop));
    __syncthreads();
    return total;
  }
};

using Crc32 = Crc<0xEDB88320>;
using Crc32c = Crc<0x82F63B78>;

// With its bytes in the order in which zlib stores them, for under 1 GiB.
__device__ inline u32 adler32_of(const u8* data, u32 length) {
  constexpr u32 MODULUS = 65521;
  __shared__ u32 plain, weighted;
  u64 a = 0, b = 0;
  const u32 head = min(u32(-reinterpret_cast<u64>(data) % 16), length), tail = (length - head) % 16;
  for (u32 at = head + 16 * threadIdx.x; at < length - tail; at += 16 * THREADS) {
    const uint4 piece = *reinterpret_cast<const uint4*>(data + at);
    const u32 words[] = {piece.x, piece.y, piece.z, piece.w};
    u32 sum = 0, sums = 0;
#pragma unroll
    for (int k = 0; k < 16; ++k) sums += sum += words[k / 4] >> k % 4 * 8 & 0xFF;
    a += sum, b += sums + u64(length - at - 16) * sum;
  }
  if (const u32 n = threadIdx.x, at = n < head ? n : length - tail + n - head; at < length)
    a += data[at], b += u64(length - at) * data[at];
  __syncthreads();
  if (threadIdx.x == 0) plain = 1, weighted = length;
  __syncthreads();
  atomicAdd(&plain, u32(a % MODULUS)), atomicAdd(&weighted, u32(b % MODULUS));
  __syncthreads();
  const auto swapped = [](u32 pair) { return pair >> 8 | (pair & 0xFF) << 8; };
  return swapped(plain % MODULUS) << 16 | swapped(weighted % MODULUS);
}
