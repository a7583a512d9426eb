// The best prefix code whose lengths keep to a limit, by package-merge.
#pragma once
#include "blocks.cuh"

constexpr int MOST_SYMBOLS = 288, MOST_BITS = 12;

// How many of the rising values at 0 to count - 1 are under the limit.
template <class ValueAt>
__device__ int count_under(u32 limit, int count, ValueAt value_at) {
  int found = 0;
#pragma unroll 1
  for (int step = 256; step; step /= 2)
    if (found + step <= count && value_at(found + step - 1) < limit) found += step;
  return found;
}

// Replaces each symbol's count by the length of its code. At least two get one.
//
// Each round pairs the items of the last, and merges those packages with the symbols by weight. The
// lightest items of the last round are taken, and a symbol's length is how often they hold it.
__device__ __noinline__ void find_lengths(u32* counts, int symbols, int most_bits) {
  __shared__ u32 weights[MOST_SYMBOLS], items[2][2 * MOST_SYMBOLS];
  __shared__ u16 sorted[MOST_SYMBOLS], places[MOST_BITS][MOST_SYMBOLS];
  __syncthreads();
  int used = 0;
#pragma unroll 1
  for (int n = threadIdx.x; n < symbols; n += THREADS) used += counts[n] > 0;
  used = prefix_sum(used).total;
  if (used < 2 && threadIdx.x == 0)
#pragma unroll 1
    for (int n = 0, more = 2 - used; more; ++n)
      if (!counts[n]) counts[n] = 1, --more;
  used = max(used, 2);
  __syncthreads();
#pragma unroll 1
  for (int n = threadIdx.x; n < symbols; n += THREADS) {
    if (!counts[n]) continue;
    int rank = used - symbols;
    for (int other = 0; other < symbols; ++other) rank += counts[other] < counts[n] + (other < n);
    weights[rank] = counts[n], sorted[rank] = n;
  }
  __syncthreads();
#pragma unroll 1
  for (int round = 0, packages = 0; round < most_bits; ++round, packages = (used + packages) / 2) {
    const u32* last = items[round % 2];
    const auto package = [&](int n) { return last[2 * n] + last[2 * n + 1]; };
    const auto weight = [&](int n) { return weights[n]; };
    u32* merged = items[1 - round % 2];
#pragma unroll 1
    for (int n = threadIdx.x; n < used; n += THREADS) {
      merged[places[round][n] = n + count_under(weights[n], packages, package)] = weights[n];
      if (n < packages) merged[n + count_under(package(n) + 1, used, weight)] = package(n);
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int n = threadIdx.x; n < used; n += THREADS) counts[sorted[n]] = 0;
#pragma unroll 1
  for (int round = most_bits - 1, taken = 2 * used - 2; round >= 0; --round) {
    const int lightest = count_under(taken, used, [&](int n) { return places[round][n]; });
#pragma unroll 1
    for (int n = threadIdx.x; n < lightest; n += THREADS) ++counts[sorted[n]];
    taken = 2 * (taken - lightest);
  }
  __syncthreads();
}

// Puts each symbol's code above its length, from bit 8 on. Symbols of one length get rising codes.
// Deflate gives the lowest codes to the shortest, and reverses them. zstd gives them to the
// longest.
template <bool DEFLATE>
__device__ __noinline__ void assign_codes(u32* lengths, int symbols) {
  u32 codes[(MOST_SYMBOLS + THREADS - 1) / THREADS] = {};
#pragma unroll
  for (int k = 0; k * THREADS < MOST_SYMBOLS; ++k) {
    const int n = k * THREADS + threadIdx.x;
    const u32 length = n < symbols ? lengths[n] : 0;
    if (!length) continue;
    u32 before = 0;  // The share of all codes, of 1 << MOST_BITS.
    for (int other = 0; other < symbols; ++other) {
      const u32 bits = lengths[other];
      if (bits && (bits == length ? other < n : (bits < length) == DEFLATE))
        before += 1 << MOST_BITS >> bits;
    }
    codes[k] = DEFLATE ? __brev(before) >> (32 - MOST_BITS) : before >> (MOST_BITS - length);
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k * THREADS < MOST_SYMBOLS; ++k)
    if (codes[k]) lengths[k * THREADS + threadIdx.x] |= codes[k] << 8;
  __syncthreads();
}
