// Blosc 1 frames. Each block of a frame is shuffled, and then compressed by itself, whole or as a
// stream for each byte of an item. The gridDim.y thread blocks of a row share a frame's blocks.
#pragma once
#include "sequences.cuh"

enum Compressor : u32 { BLOSC_LZ4 = 1, BLOSC_ZLIB = 3, BLOSC_ZSTD = 4 };
enum : u32 {
  BYTE_SHUFFLE = 1,
  UNCOMPRESSED = 2,
  BIT_SHUFFLE = 4,
  BLOSC_RESERVED = 8,
  NOT_SPLIT = 16
};
constexpr u32 BLOSC_HEADER = 16, MOST_SPLITS = 16, SHORTEST_SPLIT = 128, SHORTEST_BLOCK = 64;

// Bytes that make no whole item are never shuffled, nor are bits unless the items come in eights.
__device__ inline void unshuffle(const u8* in, u8* out, u32 size, u32 item, bool by_bytes) {
  const u32 count = size / item, shuffled = by_bytes || count % 8 == 0 ? count * item : 0;
  if (by_bytes) {
    fill(out, shuffled, [&](u32 at) { return in[at % item * count + at / item]; });
  } else {
    fill(out, shuffled, [&](u32 at) {
      const u8* column = in + at % item * count + at / item / 8;
      u32 byte = 0;
      for (int bit = 0; bit < 8; ++bit)
        byte |= (column[bit * (count / 8)] >> at / item % 8 & 1) << bit;
      return byte;
    });
  }
  copy({in + shuffled, size - shuffled}, out + shuffled);
}

// Each stream follows its length, and is stored as it is if that saves nothing.
template <class Decode>
__device__ bool decode_splits(Bytes in, u8* out, u32 splits, u32 size, Decode decode) {
  for (; splits; --splits, out += size) {
    const u32 length = in.word(0);
    if (length > LONGEST || 4 + length > in.size) return false;
    const Bytes stream = in.after(4).first(length);
    if (length == size) copy(stream, out);
    else if (decode(stream, out, size) != int(size)) return false;
    in = in.after(4 + length);
  }
  return true;
}

// This thread block's part of a frame.
template <class Decode>
__device__ i64 decode_blocks(Bytes in, u8* out, u8* scratch, i64 capacity, Compressor compressor,
                             Decode decode) {
  const u32 flags = in[2], item = in[3], size = in.word(4), block = in.word(8),
            length = in.word(12);
  if (in[0] != 2 || flags & BLOSC_RESERVED || !item || size > capacity || length > in.size)
    return REFUSED;
  if (size >> 31) return REFUSED;
  in = in.first(length);
  if (flags & UNCOMPRESSED) {
    if (length != BLOSC_HEADER + size || !block || block > size) return REFUSED;
    const u32 share = (size + gridDim.y - 1) / gridDim.y, first = min(blockIdx.y * share, size);
    return copy(in.after(BLOSC_HEADER + first).first(share), out + first), size;
  }
  if (in[1] != 1 || flags >> 5 != compressor || block < SHORTEST_BLOCK ||
      block > min(size, LONGEST))
    return REFUSED;
  const u32 blocks = (size + block - 1) / block;
  if (BLOSC_HEADER + 4 * blocks > length) return REFUSED;

  const bool by_bytes = flags & BYTE_SHUFFLE && item > 1,
             is_shuffled = by_bytes || flags & BIT_SHUFFLE;
  const bool is_split =
      !(flags & NOT_SPLIT) && item <= MOST_SPLITS && block / item >= SHORTEST_SPLIT;
  for (u32 n = blockIdx.y; n < blocks; n += gridDim.y) {
    const u32 first = n * block, count = min(block, size - first);
    const u32 splits = is_split && count == block ? item : 1;
    const Bytes streams = in.after(in.word(BLOSC_HEADER + 4 * n));
    u8* target = (is_shuffled ? scratch : out) + first;
    if (count % splits || !decode_splits(streams, target, splits, count / splits, decode))
      return REFUSED;
    if (is_shuffled) unshuffle(target, out + first, count, item, by_bytes);
  }
  return size;
}

template <class Decode>
__device__ void decode_blosc(const Job& job, Compressor compressor, Decode decode) {
  const Stretch stream = job.streams[blockIdx.x];
  const Bytes in = {job.data + stream.offset, u32(min(stream.length, 0x7FFFFFFFLL))};
  const i64 row = blockIdx.x * job.stride;
  const i64 written =
      decode_blocks(in, job.out + row, job.scratch + row, job.capacity, compressor, decode);
  if (threadIdx.x == 0)
    atomicMax(job.written + blockIdx.x, u64(written));  // REFUSED is the largest.
}
