// Encodes with zstd's finite state entropy codes (RFC 8878, section 4.1).
#pragma once
#include "blocks.cuh"

// Bits in shared memory, which one thread writes before their place is known.
struct Note {
  static constexpr int CAPACITY = 160;
  u32 words[CAPACITY / 4], bits;

  __device__ __noinline__ void put(u32 value, u32 count) {
    const u64 both = low_bits(words[bits / 32], bits % 32) | u64(value) << bits % 32;
    words[bits / 32] = both, words[bits / 32 + 1] = both >> 32, bits += count;
  }
  __device__ void align() { put(0, -bits % 8); }
  __device__ u32 bytes() const { return bits / 8; }

  // By all threads.
  __device__ __noinline__ void copy(u8* out, u32 at) const {
#pragma unroll 1
    for (u32 n = threadIdx.x; n < bytes(); n += THREADS)
      put_bits(out, 8 * (at + n), u8(words[n / 4] >> n % 4 * 8), 8);
  }
};

// Symbols are encoded from the last to the first. A state is its number plus 1 << accuracy.
struct Fse {
  static constexpr int SYMBOLS = 53, LEAST_ACCURACY = 6, MOST_ACCURACY = 8;
  u32 counts[SYMBOLS];  // How often each symbol occurs, and once built how many states it has.
  u16 firsts[SYMBOLS];
  u16 states[1 << MOST_ACCURACY];  // By symbol, and then rising.
  int accuracy;

  __device__ __noinline__ void build(int most_accuracy) {
    __syncthreads();
    const int symbol = threadIdx.x;
    u32 count = symbol < SYMBOLS ? counts[symbol] : 0;
    if (prefix_sum(count > 0).total < 2 && symbol < 2) ++count;  // A code has at least two.
    const PrefixSum used = prefix_sum(count > 0), all = prefix_sum(count);
    const int bits = min(max(log2_of(all.total) - 1, int(LEAST_ACCURACY)), most_accuracy);
    // Each symbol that occurs has one state, and its share of the others.
    const u32 size = 1 << bits, spare = size - used.total;
    const u32 first = used.before + all.before * spare / all.total;
    if (symbol < SYMBOLS) {
      firsts[symbol] = first;
      counts[symbol] = used.before + (count > 0) + (all.before + count) * spare / all.total - first;
    }
    if (symbol == 0) accuracy = bits;
    __syncthreads();
    const auto spread = [&](u32 n) { return n * (size / 2 + size / 8 + 3) & (size - 1); };
#pragma unroll 1
    for (u32 n = threadIdx.x, owner = 0; n < size; n += THREADS) {
      while (n >= firsts[owner] + counts[owner]) ++owner;
      u32 place = firsts[owner];
      for (u32 k = 0; k < counts[owner]; ++k) place += spread(firsts[owner] + k) < spread(n);
      states[place] = size + spread(n);
    }
    __syncthreads();
  }

  // The rest is for one thread alone.
  __device__ __noinline__ void describe(Note& note) const {
    note.bits = 0, note.put(accuracy - 5, 4);
#pragma unroll 1
    for (int symbol = 0, left = 1 << accuracy; left; left -= counts[symbol++]) {
      // It is one of left + 2 values. The smallest take a bit less, as far as codes are spare.
      const u32 width = log2_of(left + 1), spare = (2 << width) - left - 2,
                value = counts[symbol] + 1;
      note.put(value >> width ? value + spare : value, width + (value >= spare));
      for (int zeros = counts[symbol] ? 0 : 3; zeros == 3; note.put(zeros, 2))
        for (zeros = 0; zeros < 3 && !counts[symbol + 1]; ++zeros) ++symbol;
    }
    note.align();
  }

  // Of a symbol's states, this one reads the most bits, and so at least one.
  __device__ u32 last_state(u32 symbol) const { return states[firsts[symbol]]; }

  // The symbol's state that leads to `state`. It calls put(value, count) with the bits for that.
  template <class Put>
  __device__ u32 before(u32 state, u32 symbol, Put put) const {
    const u32 count = counts[symbol], most = accuracy - log2_of(count);
    const u32 bits = most - (state >> most < count);
    put(low_bits(state, bits), bits);
    return states[firsts[symbol] + (state >> bits) - count];
  }
};
