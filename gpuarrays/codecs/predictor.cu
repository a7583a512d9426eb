// Undoes TIFF's predictors while it copies tiles into place. A thread sums one sample of one row.
//
// The host has checked that each tile's bytes cover the pixels that are read.
#include "tiles.cuh"

struct PredictorJob {
  Batch batch;
  i64 number_bytes;
  i64 swap;  // XORed into a byte's index in its number, to give its significance.
};

// Calls visit(from, to, sample, window) for this thread's share of the work. `from` and `to` are
// where a row starts, in the tile and in the output.
template <class Visit>
__device__ void for_each_line(const PredictorJob& job, Visit visit) {
  const Batch& batch = job.batch;
  const Tile tile = batch.tiles[blockIdx.x];
  const Window window = window_of(batch, tile);
  const i64 samples = batch.pixel_bytes / job.number_bytes;
  const i64 lines = (window.y1 - window.y0) * samples;
  for (i64 line = blockIdx.y * THREADS + threadIdx.x; line < lines; line += gridDim.y * THREADS) {
    const i64 y = window.y0 + line / samples;
    const u8* from = batch.data + tile.offset + y * batch.tile_width * batch.pixel_bytes;
    visit(from, output_row(batch, tile, window, y), line % samples, window);
  }
}

// Predictor 2: each number is stored as its difference from the one to its left, as integers.
extern "C" __global__ void __launch_bounds__(THREADS) sum_numbers(const PredictorJob job) {
  const i64 size = job.number_bytes, step = job.batch.pixel_bytes;
  for_each_line(job, [&](const u8* from, u8* to, i64 sample, const Window& window) {
    u64 sum = 0;
    for (i64 x = 0; x < window.x1; ++x) {
      for (int byte = 0; byte < size; ++byte)
        sum += static_cast<u64>(from[x * step + sample * size + (byte ^ job.swap)]) << 8 * byte;
      if (x < window.x0) continue;
      for (int byte = 0; byte < size; ++byte)
        to[(x - window.x0) * step + sample * size + byte] = sum >> 8 * byte;
    }
  });
}

// Predictor 3: a row holds the top bytes of all its floats, then their next bytes, and so on. Each
// byte is stored as its difference from the one a pixel before.
extern "C" __global__ void __launch_bounds__(THREADS) sum_bytes(const PredictorJob job) {
  const i64 size = job.number_bytes, step = job.batch.pixel_bytes, samples = step / size;
  for_each_line(job, [&](const u8* from, u8* to, i64 sample, const Window& window) {
    u8 sum = 0;
    for (i64 byte = size - 1; byte >= 0; --byte)
      for (i64 x = 0; x < job.batch.tile_width; ++x, from += samples) {
        sum += from[sample];
        if (x >= window.x0 && x < window.x1) to[(x - window.x0) * step + sample * size + byte] = sum;
      }
  });
}
