// Turns a few planes into the samples of pixels, through shared memory, so that it stores words.
#include "../codecs/bytes.cuh"

constexpr int MOST_SAMPLES = 4, BYTES_PER_THREAD = 16;
constexpr int EACH = BYTES_PER_THREAD / sizeof(In), PIXELS = EACH * THREADS;

struct Job {
  const In* planes;  // (images, samples, pixels)
  In* out;           // (images, pixels, samples)
  i64 samples, pixels;
  i64 parts;  // The thread blocks for each image.
};

extern "C" __global__ void __launch_bounds__(THREADS) interleave(const Job job) {
  alignas(8) __shared__ In staged[MOST_SAMPLES * PIXELS];
  const i64 image = blockIdx.x / u32(job.parts), first = i64{blockIdx.x % u32(job.parts)} * PIXELS;
  const int samples = job.samples, count = min(job.pixels - first, i64{PIXELS});
  for (int sample = 0; sample < samples; ++sample) {
    const In* from = job.planes + (image * samples + sample) * job.pixels + first;
    In values[EACH];
#pragma unroll
    for (int n = 0; n < EACH; ++n) values[n] = from[min(int(n * THREADS + threadIdx.x), count - 1)];
#pragma unroll
    for (int n = 0; n < EACH; ++n)
      staged[(n * THREADS + threadIdx.x) * samples + sample] = values[n];
  }
  __syncthreads();
  const int start = min(int(threadIdx.x / WARP * (PIXELS / WARPS)), count);
  copy_bytes(reinterpret_cast<u8*>(job.out + (image * job.pixels + first + start) * samples),
             reinterpret_cast<const u8*>(staged + start * samples),
             min(count - start, PIXELS / WARPS) * samples * int(sizeof(In)));
}
