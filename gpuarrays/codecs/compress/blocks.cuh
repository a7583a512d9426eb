// Chunks as every stage of compression sees them. `__init__.py` fills the job.
//
// A thread block takes one block of a chunk, and each of its threads one segment of that. Threads
// take every branch together, unless a comment says otherwise.
#pragma once
#include "../prefix_sum.cuh"

constexpr int SEGMENT = 512, BLOCK = THREADS * SEGMENT;
constexpr int SHORTEST = 4, FARTHEST = 32 << 10;  // Of a match.

// It lies within a segment, and repeats bytes from anywhere in the chunk.
struct alignas(8) Match {
  u16 start, length, distance;
  u16 offset;  // What zstd stores for the distance.

  __device__ int end() const { return start + length; }
};

struct Job {
  const u8* chunks;
  i64 stride, size;  // The stride is a multiple of 16, and at least 16 more than the size.
  i64 near[2];       // The distances to the pixels on the left and above. The first wins a tie.
  Match* matches;    // For each segment, as many as it could have.
  u8* counts;        // How many it has.
  u8* out;           // For each block, `room` bytes of zero.
  i64 room;
  i64* lengths;  // How many of those it took.
};

__device__ inline int log2_of(u32 value) { return 31 - __clz(value); }
__device__ inline u32 low_bits(u32 bits, u32 count) { return bits & ~(~0u << count); }

struct Block {
  const u8* data;
  int before, size;  // How many bytes of the chunk come before it, and how many it has.
  bool is_last;
  int first, stop;  // This thread's segment, which may be empty.
  Match* matches;   // Those of the segment.
  u8* count;
  u8* out;
  i64* length;

  __device__ explicit Block(const Job& job) {
    const i64 number = i64(blockIdx.x) * gridDim.y + blockIdx.y;
    before = blockIdx.y * BLOCK, size = min(int(job.size) - before, BLOCK);
    data = job.chunks + blockIdx.x * job.stride + before, is_last = blockIdx.y + 1 == gridDim.y;
    first = threadIdx.x * SEGMENT, stop = min(first + SEGMENT, size);
    matches = job.matches + (blockIdx.x * job.stride + before + first) / SHORTEST;
    count = job.counts + number * THREADS + threadIdx.x;
    out = job.out + number * job.room, length = job.lengths + number;
  }

  __device__ u32 word(int at) const { return *reinterpret_cast<const u32*>(data + at); }

  // Each thread goes through its segment alone, and meets its literals and matches in order.
  template <class OnLiteral, class OnMatch>
  __device__ void walk(OnLiteral on_literal, OnMatch on_match) const {
    const Match *next = matches, *last = matches + *count;
    Match match = next < last ? *next : Match{};
    int from = first, to = next < last ? match.start : stop;  // The literals that come next.
    uint4 piece = {};
#pragma unroll 1
    for (int at = first; at < stop; at += 4) {
      if (at % 16 == 0) piece = *reinterpret_cast<const uint4*>(data + at);
      if (at + 4 > from) {
#pragma unroll
        for (int k = 0; k < 4; ++k)
          if (at + k >= from && at + k < to) on_literal(piece.x >> 8 * k & 0xFF);
      }
      piece = {piece.y, piece.z, piece.w, 0};
      if (next == last || to >= at + 4) continue;
      on_match(match);  // It reaches at least to the end of this word.
      from = match.end(), to = ++next < last ? (match = *next).start : stop;
    }
  }

  // For bytes that are stored as they are.
  __device__ void copy(int from, int count, int to) const {
    for (int n = threadIdx.x; n < count; n += THREADS) out[to + n] = data[from + n];
  }
};

// One thread's bits, in zeros that it shares with others. Each value goes above the one before it,
// or below it if they run DOWN.
template <bool DOWN = false>
struct BitWriter {
  u32* word;
  u64 bits = 0;
  u32 held;
  bool is_shared = true;

  __device__ BitWriter(u8* out, u32 at)
      : word(reinterpret_cast<u32*>(out) + (at - DOWN) / 32), held((DOWN ? -at : at) % 32) {}

  // Of 32 bits at most.
  __device__ void put(u32 value, u32 count) {
    bits = DOWN ? bits << count | value : bits | u64(value) << held;
    if ((held += count) < 32) return;
    held -= 32;
    const u32 full = DOWN ? bits >> held : bits;
    if (is_shared) atomicOr(word, full);
    else *word = full;
    if (!DOWN) bits >>= 32;
    word += DOWN ? -1 : 1, is_shared = false;
  }

  // A writer that has put nothing may stand in a word that another fills, and stores as its own.
  __device__ void finish() const {
    if (held && bits) atomicOr(word, DOWN ? bits << (32 - held) : bits);
  }
};

__device__ __noinline__ void put_bits(u8* out, u32 at, u64 value, u32 count) {
  BitWriter<> writer(out, at);
  writer.put(value, min(count, 32u)), writer.put(value >> 32, count - min(count, 32u));
  writer.finish();
}
