// Turns a few planes into the samples of pixels, through shared memory, so that it stores words.
#include "../codecs/bytes.cuh"

constexpr int MOST_SAMPLES = 4, EACH = sizeof(uint4) / sizeof(In), PIXELS = EACH * THREADS;

struct Job {
  const In* planes;  // (images, samples, pixels)
  In* out;           // (images, pixels, samples)
  i64 samples, pixels;
  i64 parts;  // The thread blocks for each image.
};

template <int VECTORS>
union Values {
  uint4 vectors[VECTORS];
  In at[VECTORS * EACH];
};

__device__ inline bool is_aligned(const In* address) {
  return reinterpret_cast<u64>(address) % sizeof(uint4) == 0;
}

// A thread puts the samples of EACH neighbouring pixels in order, in its registers.
template <int SAMPLES>
__device__ void stage(const In* from, i64 pitch, int count, uint4* staged) {
  Values<SAMPLES> pixels;
#pragma unroll
  for (int sample = 0; sample < SAMPLES; ++sample, from += pitch) {
    Values<1> plane;
    if (count == PIXELS && is_aligned(from)) {
      plane.vectors[0] = reinterpret_cast<const uint4*>(from)[threadIdx.x];
    } else {
#pragma unroll
      for (int n = 0; n < EACH; ++n)
        plane.at[n] = from[min(int(threadIdx.x * EACH + n), count - 1)];
    }
#pragma unroll
    for (int n = 0; n < EACH; ++n) pixels.at[n * SAMPLES + sample] = plane.at[n];
  }
#pragma unroll
  for (int n = 0; n < SAMPLES; ++n) staged[threadIdx.x * SAMPLES + n] = pixels.vectors[n];
}

extern "C" __global__ void __launch_bounds__(THREADS) interleave(const Job job) {
  __shared__ uint4 staged[MOST_SAMPLES * THREADS];
  const i64 image = blockIdx.x / u32(job.parts), first = i64{blockIdx.x % u32(job.parts)} * PIXELS;
  const int samples = job.samples, count = min(job.pixels - first, i64{PIXELS});
  const In* from = job.planes + image * samples * job.pixels + first;
  In* to = job.out + (image * job.pixels + first) * samples;
  if (samples == 2) stage<2>(from, job.pixels, count, staged);
  if (samples == 3) stage<3>(from, job.pixels, count, staged);
  if (samples == 4) stage<4>(from, job.pixels, count, staged);
  __syncthreads();
  if (count == PIXELS && is_aligned(to)) {
    for (int n = threadIdx.x; n < samples * THREADS; n += THREADS)
      reinterpret_cast<uint4*>(to)[n] = staged[n];
    return;
  }
  const int start = min(int(threadIdx.x / WARP * (PIXELS / WARPS)), count);
  copy_bytes(reinterpret_cast<u8*>(to + start * samples),
             reinterpret_cast<const u8*>(staged) + start * samples * sizeof(In),
             min(count - start, PIXELS / WARPS) * samples * int(sizeof(In)));
}
