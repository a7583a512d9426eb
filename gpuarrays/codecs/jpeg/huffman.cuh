// Reads Huffman codes from an unstuffed scan (ITU-T T.81, annexes C and F).
#pragma once
#include "job.cuh"

constexpr int NO_CODE = MAX_CODE_LENGTH + 1;  // The length reported for bits that match no code.
constexpr int FAST_BITS = 9;

// Past the end of the scan it repeats the last word, so no position can take it out of bounds.
class BitReader {
 public:
  __device__ BitReader(const u32* words, u32 bits, u32 position)
      : words_(words), last_word_(bits / 32), position_(position) {
    current_ = load(position / 32);
    next_ = load(position / 32 + 1);
  }
  __device__ u32 position() const { return position_; }
  __device__ u32 peek() const { return __funnelshift_l(next_, current_, position_); }

  // At most 32 bits.
  __device__ void skip(int count) {
    const u32 before = position_;
    position_ += count;
    if ((position_ ^ before) & 32) {
      current_ = next_;
      next_ = load(position_ / 32 + 1);
    }
  }

 private:
  __device__ u32 load(u32 word) const { return __ldg(words_ + min(word, last_word_)); }

  const u32* words_;
  u32 last_word_, position_, current_, next_;
};

// A code, which is followed by `size` bits of a coefficient's value.
struct Code {
  u32 packed;

  __device__ static Code of(int length, int symbol) { return {u32(length << 8 | symbol)}; }
  __device__ int length() const { return packed >> 8; }
  __device__ int symbol() const { return packed & 255; }
  __device__ int zeros_before() const { return symbol() >> 4; }
  __device__ int size() const { return symbol() & 15; }
  __device__ int total_bits() const { return length() + size(); }
  __device__ bool ends_block() const { return size() == 0 && symbol() != SIXTEEN_ZEROS; }

  // `ahead` is what BitReader::peek gave at the start of the code.
  __device__ int value(u32 ahead) const {
    const int bits = __funnelshift_l(ahead << length(), 0, size());
    return 2 * bits < 1 << size() ? bits + 1 - (1 << size()) : bits;
  }
};

struct HuffmanTable {
  u16 fast[1 << FAST_BITS];        // Codes by their first bits. 0 where the code is longer.
  u16 limit[MAX_CODE_LENGTH + 1];  // Codes up to this length, padded to 16 bits, are smaller.
  int shift[MAX_CODE_LENGTH + 1];  // From a code of this length to the index of its symbol.
  const u8* symbols;

  __device__ void define(const u8* counts) {
    symbols = counts + MAX_CODE_LENGTH;
    int code = 0, index = 0;
    for (int length = 1; length <= MAX_CODE_LENGTH; ++length, code *= 2) {
      shift[length] = index - code;
      index += counts[length - 1];
      code += counts[length - 1];
      limit[length] = code << (MAX_CODE_LENGTH - length);
    }
  }

  // Bisects the longest LENGTHS lengths, a power of two, so that a warp's threads stay together.
  template <int LENGTHS>
  __device__ Code search(u32 ahead) const {
    int length = MAX_CODE_LENGTH + 1 - LENGTHS;
#pragma unroll
    for (int step = LENGTHS / 2; step; step /= 2)
      if (ahead >> 16 >= limit[length + step - 1]) length += step;
    if (ahead >> 16 >= limit[length]) return Code::of(NO_CODE, 0);
    return Code::of(length, symbols[int(ahead >> (32 - length)) + shift[length]]);
  }

  __device__ Code decode(u32 ahead) const {
    const Code code = {fast[ahead >> (32 - FAST_BITS)]};
    return code.packed ? code : search<MAX_CODE_LENGTH / 2>(ahead);
  }
};

// Builds tables[i] from definition(i), in shared memory. Every thread of the block has to call this.
template <class Definition>
__device__ void build_tables(HuffmanTable* tables, int count, Definition definition) {
  if (int(threadIdx.x) < count) tables[threadIdx.x].define(definition(threadIdx.x));
  __syncthreads();
  for (int i = 0; i < count; ++i) {
    for (u32 prefix = threadIdx.x; prefix < 1 << FAST_BITS; prefix += THREADS) {
      const Code code = tables[i].search<MAX_CODE_LENGTH>(prefix << (32 - FAST_BITS));
      tables[i].fast[prefix] = code.length() <= FAST_BITS ? code.packed : 0;
    }
  }
  __syncthreads();
}

// Which component the block at `slot` in an MCU belongs to.
__device__ inline int component_at(int slot, int first_component_blocks) {
  return max(0, slot + 1 - first_component_blocks);
}
