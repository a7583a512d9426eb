// A batch of streams, as every decompressor receives it. `device.py` fills these structs.
//
// A thread block decodes a stream. Its threads take every branch together, unless a comment says
// otherwise, and all return the same.
#pragma once
#include "../stretch.cuh"

struct Job {
  const u8* data;
  const Stretch* streams;
  u8* out;
  u8* scratch;   // For Blosc, rows like those of `out`.
  i64 stride;    // From one stream's row of `out` to the next.
  i64 capacity;  // How much of a row may be written.
  u64* written;  // For each stream, from zero: how many bytes it gave, or REFUSED.
};

// The stream is damaged or unusual, and is left to the host.
constexpr int REFUSED = -1;
// The most bytes, compressed or not, whose bits an int can count with room to spare.
constexpr u32 LONGEST = 1 << 27;

// Stored bytes. Whatever lies outside them reads as zero.
struct Bytes {
  const u8* data;
  u32 size;

  __device__ u32 operator[](u32 at) const { return at < size ? data[at] : 0; }

  // Little-endian.
  __device__ u64 number(u32 at, int count) const {
    u64 value = 0;
    while (count--) value = value << 8 | (*this)[at + count];
    return value;
  }

  __device__ u32 word(int at) const {
    if (at < 4 || u32(at) + 8 > size) return number(at, 4);
    const u64 address = reinterpret_cast<u64>(data + at);
    const u32* pair = reinterpret_cast<const u32*>(data + at - address % 4);
    return __funnelshift_r(pair[0], pair[1], 8 * address);
  }

  __device__ Bytes first(u32 count) const { return {data, min(count, size)}; }
  __device__ Bytes after(u32 count) const {
    return {data + min(count, size), size - min(count, size)};
  }
};

// The leader, thread 0, alone runs `work`, between two barriers, and every thread gets its result.
template <class Work>
__device__ auto by_leader(Work work) {
  __shared__ decltype(work()) result;
  __syncthreads();
  if (threadIdx.x == 0) result = work();
  __syncthreads();
  return result;
}

// How many blocks or frames a stream may have. One of little but empty blocks would hold the GPU.
__device__ inline int most_blocks(int capacity) { return 4 + capacity / 64; }

// Calls decode(bytes, out, capacity), which returns how many bytes it gave, or REFUSED.
template <class Decode>
__device__ void decode_stream(const Job& job, Decode decode) {
  const Stretch stream = job.streams[blockIdx.x];
  const Bytes in = {job.data + stream.offset, u32(stream.length)};
  const bool fits = stream.length <= LONGEST && job.capacity <= LONGEST;
  const i64 written = fits ? decode(in, job.out + blockIdx.x * job.stride, job.capacity) : REFUSED;
  if (threadIdx.x == 0) job.written[blockIdx.x] = written;
}
