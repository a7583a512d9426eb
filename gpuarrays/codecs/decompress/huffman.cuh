// Huffman codes, and how all threads decode one stream of them.
//
// A window of the stream is cut into a share for each thread. A thread starts on a guess, but a
// prefix code soon falls into step, so the end that it reaches is probably right. Each thread then
// starts again from its neighbour's end, until no start changes.
#pragma once
#include "streams.cuh"

constexpr int SHARE_WORDS = 9;  // Odd, which spreads the threads over the banks.
constexpr int SHARE_BITS = 32 * SHARE_WORDS, WINDOW_WORDS = THREADS * SHARE_WORDS;
constexpr int MARGIN_WORDS = 4;  // For the codes that start in the window and end beyond it.

__shared__ u32 window[WINDOW_WORDS + MARGIN_WORDS];

template <class WordAt>
__device__ void load_window(int words, WordAt word_at) {
  __syncthreads();
#pragma unroll 6
  for (int n = threadIdx.x; n < words + MARGIN_WORDS; n += THREADS) window[n] = word_at(n);
  __syncthreads();
}

// From byte `first` on.
__device__ inline void load_bytes(int words, Bytes in, int first) {
  load_window(words, [&](int n) { return in.word(first + 4 * n); });
}

// The window's 32 bits from `at` on, with the first at the bottom.
__device__ inline u32 peek(u32 at) {
  return __funnelshift_r(window[at / 32], window[at / 32 + 1], at);
}

__device__ inline u32 low_bits(u32 bits, u32 count) { return bits & ~(~0u << count); }

// A canonical code: shorter codes come first, and symbols of one length are in order.
//
// Its user keeps a table of what the next few bits mean, with zero for a code that is longer.
struct Code {
  static constexpr int MOST_BITS = 15;
  static constexpr u32 NO_SYMBOL = 0xFFF;
  struct Found {
    u32 symbol, length;
  };

  u16 sorted[288];
  u32 counts[MOST_BITS + 1];
  u32 limits[MOST_BITS + 1];  // The first code that is longer, padded to MOST_BITS.
  u32 shifts[MOST_BITS + 1];  // From a code to its place in `sorted`.

  // The code at the bottom of `bits`, which has at least `length`. Any thread may call this alone.
  __device__ Found search(u32 bits, u32 length = 1) const {
    const u32 code = __brev(bits) >> (32 - MOST_BITS);
    while (length <= MOST_BITS && code >= limits[length]) ++length;
    if (length > MOST_BITS) return {NO_SYMBOL, MOST_BITS};
    return {sorted[(code >> (MOST_BITS - length)) + shifts[length]], length};
  }

  // Returns false unless the code is complete, empty, or one symbol of one bit.
  template <class Entry, class EntryOf>
  __device__ bool build(const u8* lengths, int symbols, Entry* table, u32 table_bits,
                        EntryOf entry_of) {
    const u32 length = threadIdx.x;
    const bool takes_part = length >= 1 && length <= MOST_BITS;
    __syncthreads();
    if (takes_part) {
      u32 count = 0;
#pragma unroll 8
      for (int symbol = 0; symbol < symbols; ++symbol) count += lengths[symbol] == length;
      counts[length] = count;
    }
    __syncthreads();
    if (takes_part) {
      u32 code = 0, place = 0;
      for (u32 shorter = 1; shorter < length; ++shorter)
        code = (code + counts[shorter]) * 2, place += counts[shorter];
      limits[length] = (code + counts[length]) << (MOST_BITS - length);
      shifts[length] = place - code;
#pragma unroll 8
      for (int symbol = 0; symbol < symbols; ++symbol)
        if (lengths[symbol] == length) sorted[place++] = symbol;
    }
    __syncthreads();
    const u32 used = limits[MOST_BITS], all = 1 << MOST_BITS;
    if (used != all && (used > all || used != limits[1])) return false;
    // A thread's codes rise, so each is at least as long as the one before.
    Found found = {0, 1};
#pragma unroll 1
    for (u32 code = threadIdx.x; code < 1 << table_bits; code += THREADS) {
      const u32 bits = __brev(code) >> (32 - table_bits);
      found = search(bits, found.length);
      table[bits] = found.length <= table_bits ? entry_of(found) : 0;
    }
    __syncthreads();
    return true;
  }
};

enum Stop : u32 { NO_STOP, END_CODE, BAD_CODE };

// What a thread finds in its share of the window. `bytes` counts the literals and the matches.
struct Share {
  u32 start, end;
  Stop stop;
  u32 literals, matches, bytes;
};

// Those after the first stop are empty.
struct Shares {
  Share own;
  u32 end;  // Of the last, as is the stop.
  Stop stop;
};

// Splits the window's bits from `first`, which is under 8, to `last` or to the last share's end.
// scan(start, limit) gives the share of the codes that start in that range, up to a stop.
template <class Scan>
__device__ Shares share_out(u32 first, u32 last, u32 share_bits, Scan scan) {
  __shared__ u32 ends[THREADS], last_thread;
  __shared__ Stop stop;
  const u32 thread = threadIdx.x, limit = min(first + (thread + 1) * share_bits, last);
  u32 start = first + thread * share_bits, count;
  Share own;
  // Each turn settles at least one more thread.
  for (bool stale = true;;) {
    const Share found = scan(start, stale ? limit : 0);  // A warp may vote in it.
    if (stale) own = found;
    if (thread == 0) last_thread = THREADS - 1;
    ends[thread] = own.end;
    __syncthreads();
    if (own.stop || limit == last) atomicMin(&last_thread, thread);
    __syncthreads();
    count = last_thread + 1;
    start = thread ? ends[thread - 1] : first;
    stale = thread < count && start != own.start;
    if (thread == count - 1) stop = own.stop;
    if (!__syncthreads_or(stale)) break;
  }
  return {thread < count ? own : Share{}, ends[count - 1], stop};
}

// One thread's literals, stored a word at a time once they are aligned.
struct LiteralWriter {
  int at;  // From `words`.
  u8* words;
  u32 word = 0;

  __device__ explicit LiteralWriter(u8* to)
      : at(-int(-reinterpret_cast<u64>(to) % 4)), words(to - at) {}

  __device__ void put(u32 byte, bool wanted = true) {
    if (wanted & (at < 0)) words[at] = byte;
    if (wanted) word = word >> 8 | byte << 24, ++at;
    if (wanted & (at > 0) & (at % 4 == 0)) *reinterpret_cast<u32*>(words + at - 4) = word;
  }

  // Returns where the literals end.
  __device__ u8* finish() const {
#pragma unroll 1
    for (int held = at % 4; held > 0; --held) words[at - held] = word >> (32 - 8 * held);
    return words + at;
  }
};
