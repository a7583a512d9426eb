// Stage 4: from signs and bit planes to coefficients (E.1.1). One warp for each code-block, and one
// thread for each column of a stripe.
#include "job.cuh"

// A magnitude whose low bits were cut off lies in the middle of what they might have been.
__device__ inline u32 coefficient(const CodeBlock& block, u32 bits, bool negative) {
  if (!bits) return 0;
  const int last = block.passes - 1, cut_off = block.planes - 1 - plane_of(last);
  // A significance pass leaves out what was significant before it.
  const bool left_out = type_of(last) == SIGNIFICANCE && bits > 1;
  const int halves = (2 * bits + (1 << left_out)) << cut_off;
  if (!block.step) return negative ? -(halves / 2) : halves / 2;
  return __float_as_uint(float(negative ? -halves : halves) * (block.step / 2));
}

__device__ inline void write_column(const Job& job, const CodeBlock& block, int stripe, int x) {
  u32 bits[STRIPE_HEIGHT] = {}, signs = 0;
  if (block.passes) {
    const int group = stripe * block.groups_across() + x / GROUP_WIDTH;
    const u32* word = job.words + block.first_word + group;
    const int shift = x % GROUP_WIDTH * STRIPE_HEIGHT;
    signs = *word >> shift;
    for (int plane = plane_of(block.passes - 1); plane >= 0; --plane) {
      const u32 column = *(word += block.groups()) >> shift;
#pragma unroll
      for (int row = 0; row < STRIPE_HEIGHT; ++row) bits[row] = 2 * bits[row] + (column >> row & 1);
    }
  }
  u32* out = job.subbands(0) + block.corner + x;
#pragma unroll
  for (int row = 0; row < STRIPE_HEIGHT; ++row)
    if (const int y = stripe * STRIPE_HEIGHT + row; y < block.height)
      out[y * job.pitch()] = coefficient(block, bits[row], signs >> row & 1);
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantise_blocks(const Job job) {
  if (job.status[job.tile_number()] != DECODED) return;
  const Codestream& stream = job.codestreams[job.tile_number()];
  for (u32 i = blockIdx.y * WARPS + threadIdx.x / WARP; i < stream.blocks; i += gridDim.y * WARPS) {
    const CodeBlock block = job.blocks[stream.first_block + i];
    for (int stripe = 0; stripe < block.stripes(); ++stripe)
      for (int x = threadIdx.x % WARP; x < block.width; x += WARP)
        write_column(job, block, stripe, x);
  }
}
