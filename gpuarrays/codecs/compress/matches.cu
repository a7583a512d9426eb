// Finds the matches that take fewer bits than their bytes would as literals.
//
// A match may repeat the pixel on the left, the row above, or earlier bytes that had the same hash.
// All threads first sweep the block together, and mark where one of those fits. Each then goes from
// mark to mark in its own segment. Noise has few marks, and so takes little time.
#include "blocks.cuh"

// About how many bits a match takes, if its distance is a usual one, and if it is new.
constexpr int USUAL_BITS = 12, NEW_BITS = 20;
constexpr int HASH_BITS = 13, STEP = 4 * THREADS;

// An entry is a place, above 16 more bits of its hash. With these bits flipped, the greatest is the
// first place of the latest step, which the rest of that step can use.
constexpr u32 FLIP = (STEP - 1) << 16;
__shared__ u32 table[1 << HASH_BITS];
__shared__ u32 marks[BLOCK / 32];

// The mean length of a Huffman code for the block's bytes, from a sample of them.
__device__ inline float bits_per_byte(const Block& block) {
  constexpr int EVERY = 7;
  __shared__ u32 counts[256];
  for (int n = threadIdx.x; n < 256; n += THREADS) counts[n] = 0;
  __syncthreads();
  const int samples = (block.size + EVERY - 1) / EVERY;
  for (int n = threadIdx.x; n < samples; n += THREADS)
    atomicAdd(&counts[block.data[EVERY * n]], 1u);
  __syncthreads();
  float bits = 0;
  for (int n = threadIdx.x; n < 256; n += THREADS)
    bits += counts[n] * max(1.f, log2f(samples / max(1.f, float(counts[n]))));
  return float(prefix_sum(ceilf(bits)).total) / samples;
}

// Twelve bytes, which hold the eight at each of four places.
struct Bytes {
  u32 a, b, c;

  __device__ static Bytes at(const Block& block, int place) {
    const int word = place & ~3, shift = 8 * place;
    const u32 second = block.word(word + 4), third = block.word(word + 8);
    return {__funnelshift_r(block.word(word), second, shift), __funnelshift_r(second, third, shift),
            __funnelshift_r(third, block.word(word + 12), shift)};
  }

  __device__ Bytes operator^(Bytes other) const { return {a ^ other.a, b ^ other.b, c ^ other.c}; }
  __device__ u64 eight(int k) const {
    return u64(__funnelshift_r(b, c, 8 * k)) << 32 | __funnelshift_r(a, b, 8 * k);
  }
};

// Marks the places, and notes for each the distance that its hash gives, or zero.
__device__ inline void sweep(const Job& job, const Block& block, float bits, u16* distances) {
  const auto bytes_worth = [&](float cost) {
    return ~0ull >> (64 - 8 * min(max(int(cost / bits) + 1, SHORTEST), 8));
  };
  const u64 near = bytes_worth(USUAL_BITS), far = bytes_worth(NEW_BITS);
  // Wide values repeat as a whole, so the places where they start get half of the table.
  const bool is_wide = (job.near[0] | job.near[1]) % 4 == 0;
  for (int at = 4 * threadIdx.x; at - 4 * int(threadIdx.x) < block.size; at += STEP) {
    const bool inside = at < block.size;
    const Bytes own = inside ? Bytes::at(block, at) : Bytes{};
    u32 slots[4], entries[4], earlier[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u32 hash = (own.eight(k) & far) * 0x9E3779B97F4A7C15 >> 32;
      slots[k] = hash >> (32 - HASH_BITS), entries[k] = u32(at + k) << 16 | u16(hash >> 3);
      if (is_wide) slots[k] = slots[k] & ~1 | (k > 0);
      earlier[k] = table[slots[k]];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (inside) atomicMax(&table[slots[k]], entries[k] ^ FLIP);
    __syncthreads();
    if (!inside) continue;

    const auto changes = [&](int distance) {
      return distance <= block.before + at ? own ^ Bytes::at(block, at - distance) : Bytes{~0u};
    };
    const Bytes one = changes(job.near[0]), other = changes(job.near[1]);
    u64 found = 0;
    u32 marked = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      u32 distance = 0;
      const auto prefer = [&](u32 entry) {
        const u32 gap = entries[k] - (entry ^ FLIP);
        if (!u16(gap) && (gap >> 16) - 1 < u32(min(FARTHEST, at + k))) distance = gap >> 16;
      };
      prefer(earlier[k]), prefer(table[slots[k]]);
      found |= u64(distance) << 16 * k;
      marked |= (distance || !(one.eight(k) & near) || !(other.eight(k) & near)) << k;
    }
    *reinterpret_cast<u64*>(distances + at) = found;
    if (marked) atomicOr(&marks[at / 32], marked << at % 32);
  }
  __syncthreads();
}

__device__ inline u64 eight_at(const Block& block, int at) {
  const u64* pair = reinterpret_cast<const u64*>(block.data + (at & ~7));
  return pair[0] >> 8 * (at & 7) | pair[1] << 1 << (63 - 8 * (at & 7));
}

// It is empty if it is too short. One of eight bytes or more may start up to three bytes late,
// since a shorter match that ends within it would be a waste.
__device__ inline Match match_at(const Block& block, int at, u64 own, int distance) {
  u64 changes = own ^ eight_at(block, at - distance);
  int start = at, end = at;
  if (changes < 1 << 24) start += (log2_of(changes) + 8) / 8, changes = 0;
  while (!changes && (end += 8) < block.stop)
    changes = eight_at(block, end) ^ eight_at(block, end - distance);
  end = min(end + (changes ? (__ffsll(changes) - 1) / 8 : 0), block.stop);
  if (end - start < (start > at ? 8 : SHORTEST)) return {};
  return {u16(start), u16(end - start), u16(distance)};
}

extern "C" __global__ void __launch_bounds__(THREADS) find_matches(const Job job) {
  const Block block(job);
  for (int n = threadIdx.x; n < 1 << HASH_BITS; n += THREADS) table[n] = 0;
  for (int n = threadIdx.x; n < BLOCK / 32; n += THREADS) marks[n] = 0;
  const float bits = bits_per_byte(block);
  // A match is as large as the distances of the shortest, so it overwrites none that is still
  // needed.
  u16* distances = reinterpret_cast<u16*>(block.matches) - block.first;
  sweep(job, block, bits, distances);

  // From here on, each thread works alone.
  int count = 0, previous = 0;
  for (int at = block.first; at + SHORTEST <= block.stop;) {
    const u32 ahead = marks[at / 32] >> at % 32;
    at += ahead ? __ffsll(ahead) - 1 : 32 - at % 32;
    if (!ahead || at + SHORTEST > block.stop) continue;
    const u64 own = eight_at(block, at);
    const int candidates[] = {int(job.near[0]), int(job.near[1]), previous, distances[at]};
    Match best = {};
    float most = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int distance = candidates[n];
      bool is_worth_trying =
          distance && distance <= block.before + at && best.length < block.stop - at;
      for (int tried = 0; tried < n; ++tried) is_worth_trying &= distance != candidates[tried];
      if (!is_worth_trying) continue;
      const Match match = match_at(block, at, own, distance);
      const float gain =
          match.length * bits - (n < 3 ? USUAL_BITS : NEW_BITS / 2 + log2_of(distance));
      if (gain > most) most = gain, best = match;
    }
    at = max(best.end(), at + 1);
    if (best.length) block.matches[count++] = best, previous = best.distance;
  }
  *block.count = count;
}
