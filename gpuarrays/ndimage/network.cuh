// The median of a few flat arrays, by Batcher's sorting network in registers. The compiler drops
// the comparisons that the middle does not depend on. Any other rank is made the middle by filling
// the spare inputs with the lowest and the highest key.
#pragma once
#include "lookups.cuh"

constexpr bool PACKED = sizeof(In) <= 2;
using Word = Key<In>;  // What a thread writes.

struct Job {
  Word* out;
  i64 size;  // In words.
  i64 count, lowest;
  u64 lookups[MOST_LOOKUPS];
};

// The pairs of places that the odd-even merge sort puts in order, one after another.
template <int N>
struct Network {
  int size = 0;
  u8 low[N * N]{}, high[N * N]{};

  __device__ constexpr Network() {
    for (int sorted = 1; sorted < N; sorted *= 2)
      for (int gap = sorted; gap > 0; gap /= 2)
        for (int n = gap % sorted; n + gap < N; ++n) {
          const bool is_paired = (n - gap % sorted) / gap % 2 == 0;
          if (is_paired && n / (2 * sorted) == (n + gap) / (2 * sorted))
            low[size] = n, high[size++] = n + gap;
        }
  }
};

template <int N>
__device__ inline void sort(Word* keys) {
  constexpr Network<N> NETWORK;
#pragma unroll
  for (int n = 0; n < NETWORK.size; ++n) {
    Word &low = keys[NETWORK.low[n]], &high = keys[NETWORK.high[n]];
    const Word a = low, b = high;
    if constexpr (PACKED) low = __vminu2(a, b), high = __vmaxu2(a, b);
    else low = min(a, b), high = max(a, b);
  }
}

// Turns packed values into keys, and back.
constexpr u32 SIGNS = !IS_SIGNED<In> ? 0 : sizeof(In) == 1 ? 0x80808080 : 0x80008000;

__device__ inline Word keys_at(u64 lookup, i64 index) {
  if constexpr (PACKED) {
    const u32* source = aligned<u32>(lookup) + index;
    return __funnelshift_r(__ldg(source), __ldg(source + 1), 8 * static_cast<u32>(lookup)) ^ SIGNS;
  } else {
    return key_of(__ldg(aligned<In>(lookup) + index));
  }
}

template <int N>
__device__ inline void median(const Job& job) {
  const i64 index = i64{blockIdx.x} * THREADS + threadIdx.x;
  if (index >= job.size) return;
  const int count = static_cast<int>(job.count), lowest = static_cast<int>(job.lowest);
  Word keys[N], moved_up[N];
#pragma unroll
  for (int k = 0; k < N; ++k) keys[k] = keys_at(job.lookups[k], index);
  if (count < N) {
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (k >= count) keys[k] = k < count + lowest ? 0 : ~Word{0};
  }
#pragma unroll
  for (int k = 0; k < N; ++k) moved_up[k] = keys[k] << 8;
  sort<N>(keys);
  if constexpr (sizeof(In) == 1) {
    sort<N>(moved_up);
    keys[N / 2] = join_bytes(keys[N / 2], moved_up[N / 2]);
  }
  if constexpr (PACKED) job.out[index] = keys[N / 2] ^ SIGNS;
  else reinterpret_cast<In*>(job.out)[index] = value_of<In>(keys[N / 2]);
}
