// Stage 2: strips stuffed bytes and restart markers from each scan, which leaves plain bits, and
// notes where each restart interval starts. One thread block for each tile.
#include "job.cuh"
#include "../prefix_sum.cuh"

constexpr int BYTES_PER_THREAD = 8;
constexpr u32 BIG_ENDIAN_WORDS = 3;  // XORed into a byte's index, so that words load in bit order.

// One prefix sum counts both kinds of byte, each in half of a word.
constexpr u32 DATA_BYTE = 1, RESTART = 1 << 16;

__device__ inline bool is_restart(u8 byte) { return byte >= RST0 && byte <= RST7; }

// Where the first thing stands that is neither data nor a restart marker, or `length`. A bare
// tile ends at a restart marker too.
__device__ u32 find_end(const u8* bytes, u32 length, bool bare) {
  __shared__ u32 end;
  if (threadIdx.x == 0) end = length;
  __syncthreads();
  for (u32 first = threadIdx.x; first < length; first += THREADS * BYTES_PER_THREAD) {
    u32 prefixes = 0;  // The loads come first, so that they are all in flight together.
#pragma unroll
    for (int n = 0; n < BYTES_PER_THREAD; ++n)
      prefixes |= (bytes[min(first + n * THREADS, length - 1)] == MARKER_PREFIX) << n;
    for (u32 i = first; prefixes && i + 1 < length; i += THREADS, prefixes >>= 1) {
      if (prefixes % 2 == 0) continue;
      const u8 next = bytes[i + 1];
      // Fill bytes may only precede a marker. Before data, libjpeg-turbo has ways of its own.
      const bool is_data = next == STUFFED && (i == 0 || bytes[i - 1] != MARKER_PREFIX);
      if (!is_data && next != MARKER_PREFIX && (bare || !is_restart(next))) atomicMin(&end, i);
    }
  }
  __syncthreads();
  return end;
}

// DATA_BYTE, RESTART, or 0 for a byte to drop.
__device__ inline u32 classify(u8 previous, u8 byte, u8 next) {
  if (byte == MARKER_PREFIX) return next == STUFFED ? DATA_BYTE : 0;
  if (previous == MARKER_PREFIX) return is_restart(byte) ? RESTART : 0;
  return DATA_BYTE;
}

extern "C" __global__ void __launch_bounds__(THREADS) unstuff_scans(const Job job) {
  if (job.has_failed()) return;
  Frame& frame = job.frames[blockIdx.x];
  const Tile& tile = job.batch.tiles[blockIdx.x];
  const u8* bytes = job.batch.data + tile.offset + frame.scan_start;
  const u32 length = tile.length - frame.scan_start;
  const u32 end = find_end(bytes, length, job.bare);
  if (end == length || (bytes[end + 1] != EOI && !is_restart(bytes[end + 1])))
    return job.fail(UNEXPECTED_MARKER);

  u8* scan = reinterpret_cast<u8*>(frame.scan);
  u32* restart_bits = job.bare ? nullptr : job.restart_bits();
  const u32 expected_restarts = frame.intervals() - 1;
  u32 kept = 0, restarts = 0;
  for (u32 base = 0; base < end; base += THREADS * BYTES_PER_THREAD) {
    const u32 first = base + threadIdx.x * BYTES_PER_THREAD;
    u8 near[BYTES_PER_THREAD + 2];  // This thread's bytes and one on either side.
#pragma unroll
    for (int i = 0; i < BYTES_PER_THREAD + 2; ++i) {
      const u32 at = first + i - 1;  // Wraps round before the first byte.
      near[i] = at <= end ? bytes[at] : 0;
    }
    u32 kind[BYTES_PER_THREAD], counts = 0;
#pragma unroll
    for (int i = 0; i < BYTES_PER_THREAD; ++i) {
      kind[i] = first + i < end ? classify(near[i], near[i + 1], near[i + 2]) : 0;
      counts += kind[i];
    }

    const PrefixSum sum = prefix_sum(counts);
    u32 to = kept + sum.before % RESTART, restart = restarts + sum.before / RESTART;
#pragma unroll
    for (int i = 0; i < BYTES_PER_THREAD; ++i) {
      if (kind[i] == DATA_BYTE) scan[to++ ^ BIG_ENDIAN_WORDS] = near[i + 1];
      if (kind[i] != RESTART) continue;
      if (restart < expected_restarts && near[i + 1] == RST0 + restart % 8)
        restart_bits[restart] = 8 * to;
      else
        job.fail(UNEXPECTED_MARKER);
      ++restart;
    }
    kept += sum.total % RESTART;
    restarts += sum.total / RESTART;
  }

  if (threadIdx.x == 0) {
    // The bit reader loads the word that the next byte would fall in.
    for (u32 to = kept; to <= (kept | BIG_ENDIAN_WORDS); ++to) scan[to ^ BIG_ENDIAN_WORDS] = 0;
    frame.bits = 8 * kept;
    if (restarts != expected_restarts) job.fail(UNEXPECTED_MARKER);
  }
}
