// Steps over several Huffman codes at once, for a walk that only asks where blocks end.
#pragma once
#include "huffman.cuh"

// All the codes of one block that FAST_BITS bits reveal, with the values that follow them.
struct Stride {
  u16 packed;

  __device__ static Stride of(int bits, int coefficients, bool ends_block) {
    return {u16(coefficients << 8 | ends_block << 7 | bits)};
  }
  __device__ int bits() const { return packed & 127; }
  __device__ bool ends_block() const { return packed & 128; }
  // A stride holds only if these leave room in the block, and one of no codes never does.
  __device__ int coefficients() const { return packed >> 8; }
};

using Strides = Stride[1 << FAST_BITS];

__device__ inline Stride stride_at(u32 prefix, const HuffmanTable& first, const HuffmanTable& ac) {
  int bits = 0, coefficients = 0;
  for (const HuffmanTable* table = &first; bits < FAST_BITS; table = &ac) {
    const Code code = {table->fast[(prefix << bits) % (1 << FAST_BITS)]};
    if (!code.packed || bits + code.length() > FAST_BITS) break;
    bits += code.total_bits();
    if (table == &ac && code.ends_block()) return Stride::of(bits, coefficients, true);
    coefficients += code.zeros_before() + 1;
  }
  return Stride::of(bits, bits ? coefficients : BLOCK_SIZE, false);
}

// Builds strides[i] for codes that start in tables[i], where DC and AC tables take turns. Every
// thread of the block has to call this.
__device__ inline void build_strides(Strides* strides, const HuffmanTable* tables, int count) {
  for (int i = 0; i < count; ++i)
    for (u32 prefix = threadIdx.x; prefix < 1 << FAST_BITS; prefix += THREADS)
      strides[i][prefix] = stride_at(prefix, tables[i], tables[i | 1]);
  __syncthreads();
}
