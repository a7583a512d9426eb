// The literals of a zstd block (RFC 8878, sections 3.1.1.3.1 and 4.2): plain, or in four streams.
#pragma once
#include "fse.cuh"
#include "huffman.cuh"

constexpr int MOST_CODE_BITS = 11, STREAMS = 4;

__shared__ u32 codes[256];
__shared__ Note weights;
__shared__ u32 stream_starts[STREAMS + 1];  // In the bits of all literals.

// Describes the code in `weights`, and returns the byte that goes before that, or 0 if it cannot.
__device__ inline u32 describe_code() {
  constexpr int MOST_PLAIN = 16, PLAIN = 127;
  __shared__ Fse fse;
  __shared__ int longest, count;  // The last symbol's weight is left out.
  if (threadIdx.x < Fse::SYMBOLS) fse.counts[threadIdx.x] = 0;
  if (threadIdx.x == 0) longest = count = 0;
  __syncthreads();
  for (int n = threadIdx.x; n < 256; n += THREADS)
    if (codes[n]) atomicMax(&longest, u8(codes[n])), atomicMax(&count, n);
  __syncthreads();
  const auto weight = [](int n) { return n < count && codes[n] ? longest + 1 - u8(codes[n]) : 0; };
#pragma unroll 1
  for (int n = threadIdx.x; n < count; n += THREADS) atomicAdd(&fse.counts[weight(n)], 1u);
  fse.build(Fse::LEAST_ACCURACY);
  if (threadIdx.x == 0 && count <= MOST_PLAIN) {
    weights.bits = 0;
#pragma unroll 1
    for (int n = 0; n < count; n += 2) weights.put(weight(n) << 4 | weight(n + 1), 8);
  } else if (threadIdx.x == 0) {  // Two states take turns.
    fse.describe(weights);
    u32 state = fse.last_state(weight(count - 1)), next = fse.last_state(weight(count - 2));
#pragma unroll 1
    for (int n = count - 3; n >= 0 && weights.bytes() <= PLAIN; --n) {
      const u32 own =
          fse.before(state, weight(n), [](u32 value, u32 bits) { weights.put(value, bits); });
      state = next, next = own;
    }
    // A state's top bit is set, and the last one marks the end.
    weights.put(low_bits(state, fse.accuracy), fse.accuracy), weights.put(next, fse.accuracy + 1);
    weights.align();
  }
  __syncthreads();
  return count <= MOST_PLAIN ? PLAIN + count : weights.bytes() <= PLAIN ? weights.bytes() : 0;
}

struct Literals {
  PrefixSum literals, bits;
  u32 each;  // In all but the last stream.
  u32 description, header, size;

  __device__ static u32 stream_bytes(int n) {
    return (stream_starts[n + 1] - stream_starts[n]) / 8 + 1;
  }

  // Calls on_stream(n) before each stream's first literal.
  template <class OnStream, class OnCode>
  __device__ void for_codes(const Block& block, OnStream on_stream, OnCode on_code) const {
    u32 stream = (literals.before + each - 1) / each, left = stream * each - literals.before;
    const auto on_literal = [&](u32 byte) {
      if (!left--) on_stream(stream++), left = each - 1;
      on_code(codes[byte]);
    };
    block.walk(on_literal, [](Match) {});
  }

  // Chooses how to store them.
  __device__ explicit Literals(const Block& block) {
    constexpr u32 FEWEST_CODED = 32;
    for (int n = threadIdx.x; n < 256; n += THREADS) codes[n] = 0;
    __syncthreads();
    u32 own = 0;
    block.walk([&](u32 byte) { atomicAdd(&codes[byte], 1u), ++own; }, [](Match) {});
    literals = prefix_sum(own), each = (literals.total + STREAMS - 1) / STREAMS;
    description = 0, header = literals.total < 32 ? 1 : literals.total < 4096 ? 2 : 3;
    size = header + literals.total;
    if (literals.total < FEWEST_CODED) return;

    find_lengths(codes, 256, MOST_CODE_BITS), assign_codes<false>(codes, 256);
    const u32 first_byte = describe_code();
    u32 started = own = 0;
    for_codes(
        block, [&](int n) { stream_starts[n] = own, started |= 1 << n; },
        [&](u32 code) { own += u8(code); });
    bits = prefix_sum(own);
    for (int n = 0; n < STREAMS; ++n)
      if (started >> n & 1) stream_starts[n] += bits.before;
    if (threadIdx.x == 0) stream_starts[STREAMS] = bits.total;
    __syncthreads();
    const u32 coded_header = literals.total < 1 << 10 ? 3 : literals.total < 1 << 14 ? 4 : 5;
    u32 coded = coded_header + 1 + weights.bytes() + 2 * (STREAMS - 1);
    for (int n = 0; n < STREAMS; ++n) coded += stream_bytes(n);
    if (first_byte && coded < size) description = first_byte, header = coded_header, size = coded;
  }

  __device__ void write(const Block& block, u32 at) const {
    constexpr u32 CODED = 2;
    if (!description) {
      const u32 value =
          header == 1 ? literals.total << 3 : literals.total << 4 | (2 * header - 3) << 2;
      if (threadIdx.x == 0) put_bits(block.out, 8 * at, value, 8 * header);
      BitWriter<> writer(block.out, 8 * (at + header + literals.before));
      block.walk([&](u32 byte) { writer.put(byte, 8); }, [](Match) {});
      return writer.finish();
    }
    const u32 jumps = at + header + 1 + weights.bytes();
    // A stream runs down from a set bit.
    const auto top = [&](int stream) {
      u32 start = jumps + 2 * (STREAMS - 1);
#pragma unroll 1
      for (int n = 0; n < stream; ++n) start += stream_bytes(n);
      return 8 * start + stream_starts[stream + 1] - stream_starts[stream];
    };
    weights.copy(block.out, at + header + 1);
    if (const int n = threadIdx.x; n < STREAMS) {
      const u64 sizes = u64(size - header) << (4 * header - 2) | literals.total;
      const u64 value = u64(description) << 8 * header | sizes << 4 | (header - 2) << 2 | CODED;
      if (n < STREAMS - 1) put_bits(block.out, 8 * (jumps + 2 * n), stream_bytes(n), 16);
      else put_bits(block.out, 8 * at, value, 8 * header + 8);
      put_bits(block.out, top(n), 1, 1);
    }
    const int first = min(literals.before / each, STREAMS - 1u);
    BitWriter<true> writer(block.out, top(first) - (bits.before - stream_starts[first]));
    for_codes(
        block, [&](int n) { writer.finish(), writer = {block.out, top(n)}; },
        [&](u32 code) { writer.put(code >> 8, u8(code)); });
    writer.finish();
  }
};
