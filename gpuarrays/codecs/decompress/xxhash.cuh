// XXH64 with a seed of zero, whose low half is zstd's checksum. It has four serial lanes.
#pragma once
#include "huffman.cuh"

__device__ inline u64 xxh64_of(Bytes in) {
  constexpr u64 P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9;
  constexpr u64 P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;
  constexpr u32 LANES = 4, STRIPE = 8 * LANES;
  static_assert(4 * WINDOW_WORDS % STRIPE == 0);
  const auto rotated = [](u64 value, int count) { return value << count | value >> (64 - count); };
  const auto mixed = [&](u64 sum, u64 input) { return rotated(sum + input * P2, 31) * P1; };

  __shared__ u64 lanes[LANES];
  const u32 lane = threadIdx.x, striped = in.size / STRIPE * STRIPE;
  u64 sum = lane == 0 ? P1 + P2 : lane == 1 ? P2 : lane == 2 ? 0 : 0 - P1;
  for (u32 first = 0; first < striped; first += 4 * WINDOW_WORDS) {
    const u32 words = min((striped - first) / 4, u32(WINDOW_WORDS));
    load_bytes(words, in, first);
    if (lane >= LANES) continue;
#pragma unroll 4
    for (u32 n = 2 * lane; n < words; n += 2 * LANES)
      sum = mixed(sum, u64(window[n + 1]) << 32 | window[n]);
  }
  if (lane < LANES) lanes[lane] = sum;
  return by_leader([&] {
    u64 hash =
        rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) + rotated(lanes[3], 18);
    for (const u64 each : lanes) hash = (hash ^ mixed(0, each)) * P1 + P4;
    hash = (striped ? hash : P5) + in.size;
    u32 at = striped;
    for (; at + 8 <= in.size; at += 8)
      hash = rotated(hash ^ mixed(0, in.number(at, 8)), 27) * P1 + P4;
    for (; at + 4 <= in.size; at += 4) hash = rotated(hash ^ in.word(at) * P1, 23) * P2 + P3;
    for (; at < in.size; ++at) hash = rotated(hash ^ in[at] * P5, 11) * P1;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
  });
}
