// The steps on either side of a compressor. blockIdx.x is the chunk, which gridDim.y blocks share.
#include "../runtime/planes.cuh"

struct CutJob {
  Planes<In> planes;
  i64 height, width;  // Of a chunk.
  u8* out;
  i64 stride;  // From one chunk to the next in `out`, in bytes.
};

// Copies each chunk to a row of its own, in C order, with zeros beyond the planes' edges.
extern "C" __global__ void __launch_bounds__(THREADS) cut_chunks(const CutJob job) {
  const Planes<In>& planes = job.planes;
  const i64 down = (planes.height + job.height - 1) / job.height;
  const i64 across = (planes.width + job.width - 1) / job.width;
  const i64 plane = blockIdx.x / (down * across);
  const i64 top = blockIdx.x / across % down * job.height, left = blockIdx.x % across * job.width;
  In* chunk = reinterpret_cast<In*>(job.out + blockIdx.x * job.stride);
  for (i64 y = blockIdx.y; y < job.height; y += gridDim.y) {
    const i64 columns = top + y < planes.height ? planes.width - left : 0;
    for (i64 x = threadIdx.x; x < job.width; x += THREADS)
      chunk[y * job.width + x] = x < columns ? planes.at(plane, top + y, left + x) : 0;
  }
}

struct Move {
  i64 from, length, to;
};

struct PackJob {
  const u8* data;
  const Move* moves;
  const u32* checksums;  // One to put after each chunk, or null.
  u8* out;
};

// Lays the chunks end to end.
extern "C" __global__ void __launch_bounds__(THREADS) pack_chunks(const PackJob job) {
  const Move move = job.moves[blockIdx.x];
  const i64 first = blockIdx.y * THREADS + threadIdx.x;
  for (i64 i = first; i < move.length; i += gridDim.y * THREADS)
    job.out[move.to + i] = job.data[move.from + i];
  if (job.checksums && first < 4)
    job.out[move.to + move.length + first] = job.checksums[blockIdx.x] >> 8 * first;
}
