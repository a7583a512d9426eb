// Lists a tile's code-blocks for the coding passes.
#pragma once
#include "job.cuh"

// The queue is sorted by this. The threads of a warp decode their blocks in step, so they should
// get blocks of one size, with as many passes and about as many bytes. The longest go first, so
// that none is left running alone at the end. Blocks with no pass go last.
__device__ inline i64 key_of(const CodeBlock& block) {
  return -(i64(block.groups() * block.passes) << 40 | i64(block.passes) << 32 | block.bytes);
}

__device__ inline int words_of(const CodeBlock& block) {
  return block.passes ? (2 + plane_of(block.passes - 1)) * block.groups() : 0;
}

// Gives each block its key, and room for its bits.
__device__ inline void enlist(const Job& job, const Codestream& stream) {
  CodeBlock* blocks = job.blocks + stream.first_block;
  u64 words = 0, queued = 0;
  for (u32 i = 0; i < stream.blocks; ++i)
    words += words_of(blocks[i]), queued += blocks[i].passes > 0;
  atomicAdd(&job.totals->queued, queued);
  u64 word = atomicAdd(&job.totals->words, words);
  for (u32 i = 0; i < stream.blocks; ++i) {
    blocks[i].first_word = word;
    word += words_of(blocks[i]);
    job.keys[stream.first_block + i] = key_of(blocks[i]);
  }
}
