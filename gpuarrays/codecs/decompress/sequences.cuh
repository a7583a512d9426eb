// Writes the output of deflate, zstd and LZ4, which is all sequences: literals, then a match.
//
// A match copies earlier output, which other matches may be writing. So the output is made a slice
// at a time. Each byte of a slice starts as a value, or as a link to an earlier byte of the slice.
// All links are then replaced by what they point to, which halves every chain, until none is left.
#pragma once
#include "streams.cuh"

constexpr int SEQUENCES = 256;
constexpr int PIECE = 16, SLICE = THREADS * PIECE;  // The bytes of a thread, and of all threads.

// It starts where the one before it ends. Only the last may be empty.
struct alignas(16) Sequence {
  int match, end;  // Where in the output the match starts, and where it ends.
  int shift;       // From a literal's place in the output to its place among the literals.
  u32 distance;
};

__shared__ Sequence sequences[SEQUENCES];

// Where this thread's piece starts, in the slice that holds `begin`. Pieces are aligned in memory.
__device__ inline int first_piece(const u8* out, int begin) {
  return begin - int(reinterpret_cast<u64>(out + begin) % PIECE) + PIECE * int(threadIdx.x);
}

// Stores those of the bytes for `first` onwards that lie in [begin, end).
__device__ inline void store_piece(const u32 (&bytes)[PIECE], u8* out, int first, int begin,
                                   int end) {
  const auto word = [&](int k) {
    return bytes[k] | bytes[k + 1] << 8 | bytes[k + 2] << 16 | bytes[k + 3] << 24;
  };
  if (first >= begin && first + PIECE <= end) {
    *reinterpret_cast<uint4*>(out + first) = {word(0), word(4), word(8), word(12)};
    return;
  }
#pragma unroll
  for (int k = 0; k < PIECE; ++k)
    if (first + k >= begin && first + k < end) out[first + k] = bytes[k];
}

// Sets out[at] to byte_at(at), for `size` bytes.
template <class ByteAt>
__device__ void fill(u8* out, int size, ByteAt byte_at) {
  for (int first = first_piece(out, 0); first < size; first += SLICE) {
    u32 bytes[PIECE];
#pragma unroll
    for (int k = 0; k < PIECE; ++k) bytes[k] = u32(first + k) < u32(size) ? byte_at(first + k) : 0;
    store_piece(bytes, out, first, 0, size);
  }
  __syncthreads();
}

__device__ inline void copy(Bytes in, u8* out) {
  fill(out, in.size, [&](int at) { return in.data[at]; });
}

// Writes the first `count` sequences from `begin` on, and returns where they end. It refuses a
// match that reaches back before `out`.
//
// The caller has checked that their literals exist, and that `out` has room. The literals may lie
// in `out`, as long as none lies before its own place.
__device__ inline int write_sequences(int count, const u8* literals, u8* out, int begin) {
  constexpr u32 LINK = 1 << 15;
  __shared__ union {
    u16 cells[SLICE];
    uint4 eights[SLICE / 8];
  } shared;
  __syncthreads();
  const int end = sequences[count - 1].end;
  bool unsound = false;
#pragma unroll 1
  for (int n = threadIdx.x; n < count; n += THREADS)
    unsound |= sequences[n].match < sequences[n].end &&
               sequences[n].distance - 1 >= u32(sequences[n].match);
  if (__syncthreads_or(unsound)) return REFUSED;
  if (begin == end) return end;

  int first = first_piece(out, begin);
  for (int slice = first - PIECE * threadIdx.x; slice < end; slice += SLICE, first += SLICE) {
    u32 bytes[PIECE] = {};
    if (first < end) {
      const int unwritten = max(slice, begin);
      int n = 0;
      for (int step = SEQUENCES / 2; step; step /= 2)
        if (sequences[min(n + step, count) - 1].end <= first) n += step;
      Sequence sequence = sequences[n];
#pragma unroll
      for (int k = 0; k < PIECE; ++k) {
        const int at = min(max(first + k, begin), end - 1);  // Those outside are never stored.
        if (at >= sequence.end) sequence = sequences[++n];
        const bool is_literal = at < sequence.match;
        const int from = is_literal ? at + sequence.shift : at - sequence.distance;
        bytes[k] = LINK + from - slice;
        if (is_literal | (from < unwritten)) bytes[k] = (is_literal ? literals : out)[u32(from)];
      }
    }
    for (;;) {
      u32 all = 0;
#pragma unroll
      for (int k = 0; k < PIECE; ++k) all |= bytes[k];
      if (!__syncthreads_or(all & LINK)) break;
      const auto pair = [&](int k) { return bytes[k] | bytes[k + 1] << 16; };
      shared.eights[2 * threadIdx.x] = {pair(0), pair(2), pair(4), pair(6)};
      shared.eights[2 * threadIdx.x + 1] = {pair(8), pair(10), pair(12), pair(14)};
      __syncthreads();
#pragma unroll
      for (int k = 0; k < PIECE; ++k)
        if (bytes[k] >= LINK) bytes[k] = shared.cells[bytes[k] - LINK];
    }
    store_piece(bytes, out, first, begin, end);
    __syncthreads();
  }
  return end;
}
