// zstd's finite state entropy codes (RFC 8878, section 4.1). One thread runs each of these alone.
#pragma once
#include "huffman.cuh"

__device__ inline int log2_of(u32 value) { return 31 - __clz(value); }

// How many of the 2^accuracy states each symbol has. -1 is one state, for a rare symbol.
struct Distribution {
  int accuracy, symbols;
  short counts[53];

  // Takes its description off the start of `in`.
  __device__ bool read(Bytes& in, int most_symbols, int most_accuracy) {
    u32 at = 4;
    const auto next_bits = [&](int count) { return low_bits(in.word(at / 8) >> at % 8, count); };
    accuracy = 5 + in[0] % 16, symbols = 0;
    if (accuracy > most_accuracy) return false;
    for (int left = 1 << accuracy; left > 0;) {
      // It is one of left + 2 values. The smallest take a bit less, as far as codes are spare.
      const int width = log2_of(left + 1), spare = (2 << width) - left - 2;
      int value = next_bits(width);
      at += width;
      if (value >= spare) value += next_bits(1) * ((1 << width) - spare), ++at;
      int times = 1;
      for (int zeros = 3; value == 1 && zeros == 3 && times <= most_symbols; at += 2)
        times += zeros = next_bits(2);
      if (symbols + times > most_symbols) return false;
      while (times--) counts[symbols++] = value - 1;
      left -= abs(value - 1);
    }
    const bool inside = at <= 8 * in.size;
    in = in.after((at + 7) / 8);
    return inside;
  }
};

// The sum of three states holds the sums of their `bits` and `all_bits`.
struct State {
  u32 word;

  // They are added to `next`, to give the next state.
  __device__ u32 bits() const { return word % 32; }
  __device__ u32 all_bits() const { return word >> 8 & 0xFF; }
  __device__ u32 extra() const { return all_bits() - bits(); }  // They pick from a symbol's range.
  __device__ u32 symbol() const { return word >> 16 & 63; }
  __device__ u32 next() const { return word >> 22; }
};

// It uses up the distribution's counts.
template <class ExtraOf>
__device__ void build_states(Distribution& from, State* states, ExtraOf extra_of) {
  const int size = 1 << from.accuracy, step = size / 2 + size / 8 + 3;
  int common = size, at = 0;
  for (int symbol = 0; symbol < from.symbols; ++symbol)
    if (from.counts[symbol] < 0) states[--common] = {u32(symbol) << 16};
  for (int symbol = 0; symbol < from.symbols; ++symbol)
    for (int n = from.counts[symbol]; n > 0; --n) {
      states[at] = {u32(symbol) << 16};
      do at = (at + step) & (size - 1);
      while (at >= common);
    }
  for (at = 0; at < size; ++at) {
    const u32 symbol = states[at].symbol(), rank = at < common ? from.counts[symbol]++ : 1;
    const u32 bits = from.accuracy - log2_of(rank);
    states[at] = {((rank << bits) - size) << 22 | symbol << 16 | (bits + extra_of(symbol)) << 8 |
                  bits};
  }
}

// Streams are read from their end, where a set bit marks the start. Negative if there is none.
__device__ inline int bits_in(Bytes in) {
  return in[in.size - 1] ? 8 * int(in.size - 1) + log2_of(in[in.size - 1]) : -1;
}

// Reads backwards through the window.
struct Backwards {
  u32 at;
  int start;  // Where in the window the stream's first bit is, or would be.

  // All threads load the `words` that end at bit `left` of the stream.
  __device__ static Backwards load(int words, Bytes in, int left) {
    const int first = (left + 7) / 8 - 4 * words;
    load_bytes(words, in, first);
    return {u32(left - 8 * first), -8 * first};
  }

  __device__ u32 take(u32 count) { return low_bits(peek(at -= count), count); }
  __device__ u32 after(State state) { return state.next() + take(state.bits()); }
  __device__ int left() const { return int(at) - start; }
};
