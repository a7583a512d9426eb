// Stage 4: decodes, dequantises and transforms each 8x8 block into its component's plane. One
// thread for each 8x8 block.
//
// The transform is that of Loeffler, Ligtenberg and Moschytz, with the scaling and rounding of
// libjpeg's default "islow" method, which decide the last bit of a pixel.
#include "huffman.cuh"

constexpr int FRACTION_BITS = 13;  // Of the multipliers.
constexpr int GUARD_BITS = 2;      // Kept between the two passes.
constexpr int MID_GREY = 128;

// The coefficients of 8-bit pixels have a norm of at most 1024. From about twice that,
// libjpeg-turbo's 16-bit arithmetic wraps in ways of its own, so such a tile is left to it.
constexpr float MAX_NORM = 2000;

// A coefficient's position in the block, by its position in the scan.
__device__ const u8 UNZIGZAG[BLOCK_SIZE] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

struct alignas(4) Step {
  u16 quantum;
  u16 position;
};

__device__ constexpr int fixed(double x) { return int(x * (1 << FRACTION_BITS) + 0.5); }

// Transforms x[0], x[STRIDE], ... x[7 * STRIDE] in place, and drops SHIFT bits with rounding.
template <int STRIDE, int SHIFT>
__device__ inline void transform(int* x) {
  constexpr int ONE = fixed(1), HALF = 1 << (SHIFT - 1);
  const int x0 = x[0], x1 = x[STRIDE], x2 = x[2 * STRIDE], x3 = x[3 * STRIDE];
  const int x4 = x[4 * STRIDE], x5 = x[5 * STRIDE], x6 = x[6 * STRIDE], x7 = x[7 * STRIDE];

  const int sum = (x0 + x4) * ONE + HALF, difference = (x0 - x4) * ONE + HALF;
  const int rotated = (x2 + x6) * fixed(0.541196100);
  const int outer = rotated + x2 * fixed(0.765366865), inner = rotated - x6 * fixed(1.847759065);
  const int even[] = {sum + outer, difference + inner, difference - inner, sum - outer};

  const int all = (x1 + x3 + x5 + x7) * fixed(1.175875602);
  const int x15 = all - (x1 + x5) * fixed(0.390180644), x17 = (x1 + x7) * fixed(0.899976223);
  const int x37 = all - (x3 + x7) * fixed(1.961570560), x35 = (x3 + x5) * fixed(2.562915447);
  const int odd[] = {x1 * fixed(1.501321110) + x15 - x17, x3 * fixed(3.072711026) + x37 - x35,
                     x5 * fixed(2.053119869) + x15 - x35, x7 * fixed(0.298631336) + x37 - x17};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[i * STRIDE] = (even[i] + odd[i]) >> SHIFT;
    x[(7 - i) * STRIDE] = (even[i] - odd[i]) >> SHIFT;
  }
}

__device__ inline u32 pack_samples(const int* x) {
  u32 packed = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) packed |= u32(min(max(x[i] + MID_GREY, 0), 255)) << (8 * i);
  return packed;
}

__device__ inline void write_samples(int* block, u8* to, i64 pitch) {
#pragma unroll
  for (int column = 0; column < BLOCK_EDGE; ++column)
    transform<BLOCK_EDGE, FRACTION_BITS - GUARD_BITS>(block + column);
#pragma unroll
  for (int row = 0; row < BLOCK_EDGE; ++row) {
    int* x = block + row * BLOCK_EDGE;
    transform<1, FRACTION_BITS + GUARD_BITS + 3>(x);  // The two passes have scaled by 8.
    *reinterpret_cast<uint2*>(to + row * pitch) = {pack_samples(x), pack_samples(x + 4)};
  }
}

// Scatters a block's coefficients down a zeroed column, and returns their squared norm.
__device__ inline float read_coefficients(BitReader reader, int dc, const HuffmanTable& table,
                                          const Step* steps, short* column) {
  float energy = 0;
  const auto put = [&](int index, int value) {
    const Step step = steps[index];
    const float product = float(value) * step.quantum;
    energy += product * product;
    column[step.position * THREADS] = short(u32(value) * step.quantum);
  };
  put(0, dc);
  for (int index = 1; index < BLOCK_SIZE; ++index) {
    const u32 ahead = reader.peek();
    const Code code = table.decode(ahead);
    index += code.zeros_before();
    if (code.ends_block() || index >= BLOCK_SIZE) break;
    put(index, code.value(ahead));
    reader.skip(code.total_bits());
  }
  return energy;
}

extern "C" __global__ void __launch_bounds__(THREADS) transform_blocks(const Job job) {
  __shared__ HuffmanTable tables[MAX_COMPONENTS];
  __shared__ Step steps[MAX_COMPONENTS][BLOCK_SIZE];
  // Registers cannot be indexed at run time, so each thread collects its block in a column here.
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
  build_tables(tables, frame.components, [&](int c) { return frame.component[c].ac; });

  short* column = &columns[0][0] + threadIdx.x;
  const u32* scan = job.scan();
  const u32 bits = frame.bits, blocks = frame.blocks(), slots = frame.blocks_per_mcu();
  const u32 h = frame.h, v = frame.v, mcus_across = frame.mcus_across;
  for (u32 i = blockIdx.y * THREADS + threadIdx.x; i < blocks; i += gridDim.y * THREADS) {
    const u32 mcu = i / slots, slot = i % slots;
    const int c = component_at(slot, h * v);
    const BlockStart start = job.block_starts()[i];
#pragma unroll
    for (int k = 0; k < BLOCK_SIZE; ++k) column[k * THREADS] = 0;
    const BitReader reader(scan, bits, start.bit);
    if (read_coefficients(reader, start.dc, tables[c], steps[c], column) > MAX_NORM * MAX_NORM)
      return job.fail(OUT_OF_RANGE);

    int block[BLOCK_SIZE];
#pragma unroll
    for (int k = 0; k < BLOCK_SIZE; ++k) block[k] = column[k * THREADS];
    u32 y = mcu / mcus_across, x = mcu % mcus_across;
    if (c == 0) y = y * v + slot / h, x = x * h + slot % h;
    write_samples(block, job.plane(c) + (y * job.plane_width + x) * BLOCK_EDGE, job.plane_width);
  }
}
