// Stage 4: decodes, dequantises and transforms each 8x8 block into its component's plane. One
// thread for each 8x8 block.
#include "dct.cuh"
#include "huffman.cuh"
#include "../bytes.cuh"

using namespace dct;

// The coefficients of 8-bit pixels have a norm of at most 1024. From about twice that,
// libjpeg-turbo's 16-bit arithmetic wraps in ways of its own, so such a tile is left to it.
constexpr float MAX_NORM = 2000;

struct alignas(4) Step {
  u16 quantum;
  u16 position;
};

// Transforms x[0], x[STRIDE], ... x[7 * STRIDE] in place, drops SHIFT bits with rounding, and adds
// OFFSET.
template <int STRIDE, int SHIFT, int OFFSET>
__device__ inline void transform(int* x) {
  constexpr int ONE = fixed(1), BIAS = (OFFSET << SHIFT) + (1 << (SHIFT - 1));
  const int x0 = x[0], x1 = x[STRIDE], x2 = x[2 * STRIDE], x3 = x[3 * STRIDE];
  const int x4 = x[4 * STRIDE], x5 = x[5 * STRIDE], x6 = x[6 * STRIDE], x7 = x[7 * STRIDE];

  const int sum = (x0 + x4) * ONE + BIAS, difference = (x0 - x4) * ONE + BIAS;
  const auto [outer, inner] = rotate_even(x2, x6);
  const int even[] = {sum + outer, difference + inner, difference - inner, sum - outer};
  const Odd odd = rotate_odd(x1, x3, x5, x7);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[i * STRIDE] = (even[i] + odd.x[i]) >> SHIFT;
    x[(7 - i) * STRIDE] = (even[i] - odd.x[i]) >> SHIFT;
  }
}

__device__ inline void write_samples(int* block, u8* to, i64 pitch) {
#pragma unroll
  for (int column = 0; column < BLOCK_EDGE; ++column)
    transform<BLOCK_EDGE, FRACTION_BITS - GUARD_BITS, 0>(block + column);
#pragma unroll
  for (int row = 0; row < BLOCK_EDGE; ++row) {
    int* x = block + row * BLOCK_EDGE;
    transform<1, FRACTION_BITS + GUARD_BITS + SCALE_BITS, MID_GREY>(x);
    *reinterpret_cast<uint2*>(to + row * pitch) = {pack_clamped(x[0], x[1], x[2], x[3]),
                                                   pack_clamped(x[4], x[5], x[6], x[7])};
  }
}

// What the transform makes of a block that has no AC coefficients, as most of bare glass has none.
__device__ inline void write_flat(int dc, u8* to, i64 pitch) {
  const int sample = ((dc + (1 << (SCALE_BITS - 1))) >> SCALE_BITS) + MID_GREY;
  const u32 word = pack_clamped(sample, sample, sample, sample);
#pragma unroll
  for (int row = 0; row < BLOCK_EDGE; ++row)
    *reinterpret_cast<uint2*>(to + row * pitch) = {word, word};
}

// Writes a block's samples, or returns false if its coefficients are out of range. Registers cannot
// be indexed at run time, so they are scattered down a `column` of shared memory first.
__device__ inline bool decode_block(BitReader reader, int dc, const HuffmanTable& table,
                                    const Step* steps, short* column, u8* to, i64 pitch) {
  float energy = 0;
  const auto dequantise = [&](int value, Step step) {
    const float product = float(value) * step.quantum;
    energy += product * product;
    return short(u32(value) * step.quantum);
  };
  int block[BLOCK_SIZE] = {dequantise(dc, steps[0])};
  Code code = table.decode(reader.peek());
  if (__all_sync(__activemask(), code.ends_block())) {
    write_flat(block[0], to, pitch);
    return energy <= MAX_NORM * MAX_NORM;
  }

#pragma unroll
  for (int k = 1; k < BLOCK_SIZE; ++k) column[k * THREADS] = 0;
  for (int index = 0; !code.ends_block() && (index += code.zeros_before() + 1) < BLOCK_SIZE;) {
    const Step step = steps[index];
    column[step.position * THREADS] = dequantise(code.value(reader.peek()), step);
    reader.skip(code.total_bits());
    code = table.decode(reader.peek());
  }
  if (energy > MAX_NORM * MAX_NORM) return false;
#pragma unroll
  for (int k = 1; k < BLOCK_SIZE; ++k) block[k] = column[k * THREADS];
  write_samples(block, to, pitch);
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS) transform_blocks(const Job job) {
  __shared__ HuffmanTable tables[MAX_COMPONENTS];
  __shared__ Step steps[MAX_COMPONENTS][BLOCK_SIZE];
  __shared__ short columns[BLOCK_SIZE][THREADS];
  if (job.has_failed()) return;
  const Frame& frame = job.frames[blockIdx.x];

  for (int i = threadIdx.x; i < frame.components * BLOCK_SIZE; i += THREADS) {
    const int c = i / BLOCK_SIZE, index = i % BLOCK_SIZE;
    const u8* table = frame.component[c].quantisation;
    const bool wide = table[0] >> 4;
    const int quantum = wide ? table[1 + 2 * index] << 8 | table[2 + 2 * index] : table[1 + index];
    steps[c][index] = {u16(quantum), UNZIGZAG[index]};
  }
  build_tables(tables, frame.codings, [&](int c) { return frame.component[c].ac; });

  short* column = &columns[0][0] + threadIdx.x;
  const u32* scan = frame.scan;
  const u32 bits = frame.bits, blocks = frame.blocks(), slots = frame.blocks_per_mcu();
  const u32 h = frame.h, v = frame.v, mcus_across = frame.mcus_across;
  const int codings = frame.codings;
  for (u32 i = blockIdx.y * THREADS + threadIdx.x; i < blocks; i += gridDim.y * THREADS) {
    const u32 mcu = i / slots, slot = i % slots;
    const int c = component_at(slot, h * v);
    const BlockStart start = job.block_starts()[i];
    u32 y = mcu / mcus_across, x = mcu % mcus_across;
    if (c == 0) y = y * v + slot / h, x = x * h + slot % h;
    u8* to = job.plane(c) + (y * job.plane_width + x) * BLOCK_EDGE;
    const BitReader reader(scan, bits, start.bit);
    const HuffmanTable& table = tables[min(c, codings - 1)];
    if (!decode_block(reader, start.dc, table, steps[c], column, to, job.plane_width))
      return job.fail(OUT_OF_RANGE);
  }
}
