// Deflate (RFC 1951). Each block has codes of its own, and ends on a whole byte.
#include "huffman.cuh"

constexpr int END_OF_BLOCK = 256, LITERALS = 286, DISTANCES = 30, LENGTHS = 19;
constexpr int LONGEST_MATCH = 258, LARGEST_STORED = BLOCK / 2, STORED_HEADER = 5;

// Counts at first. The literals and lengths, then the distances, then the lengths of their codes.
__shared__ u32 codes[LITERALS + DISTANCES + LENGTHS];

__constant__ u8 LENGTH_ORDER[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};

// Calls put(symbol, extra, count of extra bits) for all that is in this thread's segment.
template <class Put>
__device__ void for_symbols(const Block& block, Put put) {
  // Symbols stand for ranges, which double in size every 1 << steps.
  const auto put_range = [&](int first, u32 value, int steps) {
    const int bits = max(log2_of(value) - steps, 0);
    put(first + (bits << steps) + (value >> bits), low_bits(value, bits), bits);
  };
  const auto put_match = [&](Match match) {
#pragma unroll 1
    for (int left = match.length, length; left; left -= length) {
      length = left <= LONGEST_MATCH ? left : min(left - 3, LONGEST_MATCH);
      if (length == LONGEST_MATCH) put(LITERALS - 1, 0, 0);
      else put_range(END_OF_BLOCK + 1, length - 3, 2);
      put_range(LITERALS, match.distance - 1, 1);
    }
  };
  block.walk([&](u32 byte) { put(byte, 0, 0); }, put_match);
  if (threadIdx.x == THREADS - 1) put(END_OF_BLOCK, 0, 0);
}

// The same for this thread's share of the lengths of the codes.
template <class Put>
__device__ void for_lengths(Put put) {
  constexpr int EACH = 10, ZEROS = 17, FEWEST_ZEROS = 3;
  const int stop = min(EACH * int(threadIdx.x + 1), LITERALS + DISTANCES);
  for (int n = EACH * threadIdx.x, zeros; n < stop; n += zeros < FEWEST_ZEROS ? 1 : zeros) {
    for (zeros = 0; n + zeros < stop && !codes[n + zeros];) ++zeros;
    if (zeros < FEWEST_ZEROS) put(LITERALS + DISTANCES + u8(codes[n]), 0, 0);
    else put(LITERALS + DISTANCES + ZEROS, zeros - FEWEST_ZEROS, 3);
  }
}

__device__ inline void build_code(int first, int symbols, int most_bits) {
  find_lengths(codes + first, symbols, most_bits);
  assign_codes<true>(codes + first, symbols);
}

__device__ inline int store(const Block& block) {
  int at = 0;
  for (int from = 0; from < block.size; from += LARGEST_STORED) {
    const u32 count = min(block.size - from, LARGEST_STORED);
    const bool is_last = block.is_last && from + LARGEST_STORED >= block.size;
    const u64 header = u64(~count << 16 | count) << 8 | is_last;
    if (threadIdx.x < STORED_HEADER) block.out[at + threadIdx.x] = header >> 8 * threadIdx.x;
    block.copy(from, count, at + STORED_HEADER);
    at += STORED_HEADER + count;
  }
  return at;
}

extern "C" __global__ void __launch_bounds__(THREADS) encode_deflate(const Job job) {
  constexpr u32 DYNAMIC = 2, COUNT_BITS = 17, HEADER_BITS = COUNT_BITS + 3 * LENGTHS;
  const Block block(job);
  for (int n = threadIdx.x; n < LITERALS + DISTANCES + LENGTHS; n += THREADS) codes[n] = 0;
  __syncthreads();
  const auto count = [](int symbol, u32, u32) { atomicAdd(&codes[symbol], 1u); };
  for_symbols(block, count);
  build_code(0, LITERALS, MOST_BITS), build_code(LITERALS, DISTANCES, MOST_BITS);
  for_lengths(count);
  build_code(LITERALS + DISTANCES, LENGTHS, 7);

  u32 bits = 0;
  const auto measure = [&](int symbol, u32, u32 extra_bits) {
    bits += u8(codes[symbol]) + extra_bits;
  };
  for_lengths(measure);
  const PrefixSum lengths = prefix_sum(bits);
  bits = 0, for_symbols(block, measure);
  const PrefixSum symbols = prefix_sum(bits);
  // An empty stored block leads to a whole byte.
  const u32 start = HEADER_BITS + lengths.total, end = start + symbols.total;
  int size = block.is_last ? (end + 7) / 8 : (end + 3 + 7) / 8 + 4;
  if (size >= block.size + STORED_HEADER) {
    size = store(block);
  } else {
    BitWriter<> writer(block.out, HEADER_BITS + lengths.before);
    const auto write = [&](int symbol, u32 extra, u32 extra_bits) {
      const u32 code = codes[symbol];
      writer.put(code >> 8 | extra << u8(code), u8(code) + extra_bits);
    };
    for_lengths(write), writer.finish();
    writer = {block.out, start + symbols.before};
    for_symbols(block, write), writer.finish();
    if (const u32 n = threadIdx.x; n < LENGTHS)
      put_bits(block.out, COUNT_BITS + 3 * n, u8(codes[LITERALS + DISTANCES + LENGTH_ORDER[n]]), 3);
    if (threadIdx.x == 0) {
      constexpr u32 COUNTS = (LITERALS - 257) | (DISTANCES - 1) << 5 | (LENGTHS - 4) << 10;
      put_bits(block.out, 0, block.is_last | DYNAMIC << 1 | COUNTS << 3, COUNT_BITS);
      if (!block.is_last) put_bits(block.out, 8 * size - 16, 0xFFFF, 16);
    }
  }
  if (threadIdx.x == 0) *block.length = size;
}
