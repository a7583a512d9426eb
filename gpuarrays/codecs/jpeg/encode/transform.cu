// Stage 1: transforms and quantises each 8x8 block, and lists its AC coefficients as tokens. Each
// thread takes a block of luma, and then half of the threads take a block of chroma.
#include "pixels.cuh"
#include "../dct.cuh"

// Divides by a quantum, and by the transform's scale. Halves round away from zero.
struct alignas(8) Divisor {
  u32 half, reciprocal;

  __device__ static Divisor of(u32 quantum) {
    const u32 divisor = quantum << dct::SCALE_BITS;
    return {divisor / 2, ~0u / divisor + 1};
  }
  __device__ int divide(int value) const {
    const int size = __umulhi(abs(value) + half, reciprocal);
    return value < 0 ? -size : size;
  }
};

// Transforms x[0], x[STRIDE], ... x[7 * STRIDE] in place, and drops SHIFT bits with rounding.
template <int STRIDE, int SHIFT>
__device__ inline void transform(int* x) {
  constexpr int ONE = dct::fixed(1);
  int sum[4], difference[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sum[i] = x[i * STRIDE] + x[(7 - i) * STRIDE];
    difference[i] = x[i * STRIDE] - x[(7 - i) * STRIDE];
  }
  const int ends = sum[0] + sum[3], middle = sum[1] + sum[2];
  const auto [outer, inner] = dct::rotate_even(sum[0] - sum[3], sum[1] - sum[2]);
  const int even[] = {(ends + middle) * ONE, outer, (ends - middle) * ONE, inner};
  const dct::Odd odd = dct::rotate_odd(difference[0], difference[1], difference[2], difference[3]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    x[2 * i * STRIDE] = (even[i] + (1 << (SHIFT - 1))) >> SHIFT;
    x[(2 * i + 1) * STRIDE] = (odd.x[i] + (1 << (SHIFT - 1))) >> SHIFT;
  }
}

// Registers cannot be indexed at run time, so the coefficients of one block of `samples` go down a
// `column` of shared memory, in zigzag order. Returns a bit for each that is not zero.
__device__ inline u64 quantise_block(int source, const Divisor* divisors, short* column) {
  int block[BLOCK_SIZE];
#pragma unroll
  for (int i = 0; i < BLOCK_SIZE; ++i)
    block[i] = int(samples[i / BLOCK_EDGE][i / 4 % 2][source] >> i % 4 * 8 & 0xFF) - dct::MID_GREY;
#pragma unroll
  for (int y = 0; y < BLOCK_EDGE; ++y)
    transform<1, dct::FRACTION_BITS - dct::GUARD_BITS>(block + y * BLOCK_EDGE);
#pragma unroll
  for (int x = 0; x < BLOCK_EDGE; ++x)
    transform<BLOCK_EDGE, dct::FRACTION_BITS + dct::GUARD_BITS>(block + x);

  u64 nonzero = 0;
#pragma unroll
  for (int k = 0; k < BLOCK_SIZE; ++k) {
    const int value = divisors[k].divide(block[UNZIGZAG[k]]);
    column[k * THREADS] = value;
    if (value) nonzero |= 1ull << k;
  }
  return nonzero;
}

// Returns how many there are.
__device__ inline u16 list_tokens(const short* column, u64 nonzero, Token* tokens) {
  constexpr int MOST_ZEROS = SIXTEEN_ZEROS >> 4;
  int count = 0, k = 0;
  for (u64 ahead = nonzero >> 1; ahead; ++count) {
    const int zeros = __ffs(u32(ahead) | 1 << MOST_ZEROS) - 1;
    k += zeros + 1, ahead >>= zeros + 1;
    tokens[count * WARP] = Token::of(zeros, column[k * THREADS]);
  }
  if (k < BLOCK_SIZE - 1) tokens[count++ * WARP] = Token::of(0, 0);  // The end of the block.
  return count;
}

extern "C" __global__ void __launch_bounds__(THREADS) transform_pixels(const Job job) {
  __shared__ Divisor divisors[2][BLOCK_SIZE];
  __shared__ short columns[BLOCK_SIZE][THREADS];
  static_assert(THREADS == 2 * BLOCK_SIZE);
  const int table = threadIdx.x / BLOCK_SIZE, k = threadIdx.x % BLOCK_SIZE;
  divisors[table][k] = Divisor::of(job.header.quanta[table][k]);

  // A thread block takes a group of MCUs that follow each other in one tile.
  const bool colour = job.has_colour();
  const u32 blocks = job.blocks, group_blocks = colour ? GROUP_MCUS * MCU_BLOCKS : THREADS;
  const u32 groups = (blocks + group_blocks - 1) / group_blocks;
  const u32 tile = blockIdx.x / groups, first = blockIdx.x % groups * group_blocks;
  const int slot = colour ? threadIdx.x % LUMA_BLOCKS : 0;
  u32 block = first + (colour ? threadIdx.x / LUMA_BLOCKS * MCU_BLOCKS + slot : threadIdx.x);

  const u32 edge = colour ? 2 * BLOCK_EDGE : BLOCK_EDGE, mcu = colour ? block / MCU_BLOCKS : block;
  const u32 across = (u32(job.width) + edge - 1) / edge;
  const auto top = [&](int slot) { return mcu / across * edge + slot / 2 * BLOCK_EDGE; };
  const auto left = [&](int slot) { return mcu % across * edge + slot % 2 * BLOCK_EDGE; };
  if (block < blocks) {
    BlockReader reader(job, tile, top(slot), left(slot));
    colour ? reader.read_colour() : reader.read_grey();
    if (!reader.has_read_only_blank()) job.is_kept[tile] = true;
  }
  __syncthreads();

  // A block that only fills up its MCU has the DC of the one before it, and no AC.
  int fillers = 0;
  while (fillers < slot && (top(slot - fillers) >= job.height || left(slot - fillers) >= job.width))
    ++fillers;

  short* column = &columns[0][0] + threadIdx.x;
#pragma unroll 1
  for (u32 own = threadIdx.x; own < group_blocks; own += THREADS) {
    if (block < blocks) {
      const u64 nonzero = quantise_block(own - fillers, divisors[own / THREADS], column);
      const u64 at = u64(tile) * blocks + block;
      job.summaries[at] = {column[0],
                           list_tokens(column, fillers ? 0 : nonzero, job.tokens_of(at))};
    }
    block = first + threadIdx.x / 2 * MCU_BLOCKS + LUMA_BLOCKS + threadIdx.x % 2;
    fillers = 0;
  }
}
