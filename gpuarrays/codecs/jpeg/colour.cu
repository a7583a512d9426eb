// Stage 5: upsamples chroma, converts to RGB and writes the pixels that the output has room for.
// One warp for each row. The rounding is that of libjpeg's default "fancy" upsampling.
//
// A thread converts a run of pixels that is aligned in the planes. The output has any alignment,
// so the warp's runs meet in shared memory, and leave it as whole words.
#include "job.cuh"
#include "../bytes.cuh"
#include "../ycbcr.cuh"

constexpr int RUN = BLOCK_EDGE;
constexpr int RUN_WORDS = MAX_COMPONENTS * RUN / 4;

struct Run {
  int at[RUN];
};

__device__ inline uint2 load(const u8* samples) { return *reinterpret_cast<const uint2*>(samples); }

__device__ inline Run unpack(uint2 words) {
  Run run;
#pragma unroll
  for (int i = 0; i < RUN; ++i) run.at[i] = (i < 4 ? words.x : words.y) >> i % 4 * 8 & 255;
  return run;
}

// On a halved axis, a pixel lies between a near sample and a far one, which weigh 3 and 1.
__device__ inline Run upsample(const Frame& frame, const u8* plane, i64 pitch, int y, int x) {
  const int row = frame.v == 2 ? y / 2 : y;
  const int far_row = frame.v == 2 ? min(max(row + y % 2 * 2 - 1, 0), (frame.height - 1) / 2) : y;
  const u8* near = plane + row * pitch + x / 2;
  const u8* far = plane + far_row * pitch + x / 2;
  Run run;
  if (frame.width <= 4) {  // libjpeg interpolates from three samples up.
#pragma unroll
    for (int i = 0; i < RUN; ++i) run.at[i] = near[i / 2];
    return run;
  }

  // Halves round down and up in turn, so that the image keeps its mean.
  const int even = frame.v == 2 ? 8 : 4, odd = frame.v == 2 ? 7 : 8;
  const auto column = [&](int i) { return 3 * near[i] + far[i]; };
  int middle = column(0), left = x ? column(-1) : middle;
#pragma unroll
  for (int i = 0; i < RUN; i += 2) {
    const int right = x + i + 2 < frame.width ? column(i / 2 + 1) : middle;
    run.at[i] = (3 * middle + left + even) >> 4;
    run.at[i + 1] = (3 * middle + right + odd) >> 4;
    left = middle, middle = right;
  }
  return run;
}

// Writes the run of pixels that starts at (y, x), interleaved.
__device__ inline void convert(const Job& job, const Frame& frame, int y, int x, u32* words) {
  const i64 pitch = job.plane_width, at = y * pitch + x;
  // Unpacking waits for the load, so it comes once the other loads are in flight.
  const uint2 packed = load(job.plane(0) + at);
  Run second, third;
  if (frame.h == 1) {
    second = unpack(load(job.plane(1) + at));
    third = unpack(load(job.plane(2) + at));
  } else {
    second = upsample(frame, job.plane(1), pitch, y, x);
    third = upsample(frame, job.plane(2), pitch, y, x);
  }
  const Run first = unpack(packed);
  int rgb[MAX_COMPONENTS * RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    rgb[3 * i] = first.at[i], rgb[3 * i + 1] = second.at[i], rgb[3 * i + 2] = third.at[i];
  if (frame.ycbcr) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) ycbcr_to_rgb(first.at[i], second.at[i], third.at[i], rgb + 3 * i);
  }
#pragma unroll
  for (int i = 0; i < RUN_WORDS; ++i)
    words[i] = pack_clamped(rgb[4 * i], rgb[4 * i + 1], rgb[4 * i + 2], rgb[4 * i + 3]);
}

extern "C" __global__ void __launch_bounds__(THREADS) write_pixels(const Job job) {
  __shared__ u32 runs[WARPS][WARP * RUN_WORDS];
  if (job.has_failed()) return;
  const Frame frame = job.frames[blockIdx.x];
  const Tile tile = job.batch.tiles[blockIdx.x];
  const Window window = window_of(job.batch, tile);
  const int x0 = window.x0, x1 = window.x1, lane = threadIdx.x % WARP;
  u32* ours = runs[threadIdx.x / WARP];
  for_each_row(window, [&](int y) {
    u8* row = output_row(job.batch, tile, window, y);
    if (frame.components == 1)
      return copy_bytes(row, job.plane(0) + y * job.plane_width + x0, x1 - x0);
    for (int start = x0 - x0 % RUN; start < x1; start += WARP * RUN) {
      const int x = start + lane * RUN, from = max(start, x0), stop = min(start + WARP * RUN, x1);
      if (x < x1) convert(job, frame, y, x, ours + lane * RUN_WORDS);
      __syncwarp();
      const u8* pixels = reinterpret_cast<const u8*>(ours) + 3 * (from - start);
      copy_bytes(row + 3 * (from - x0), pixels, 3 * (stop - from));
      __syncwarp();
    }
  });
}
