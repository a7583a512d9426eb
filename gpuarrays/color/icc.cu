// Replaces each 8-bit RGB pixel with its entry in a table of all of them.
#include "../runtime/kernel.cuh"

struct Job {
  const u8* in;  // (pixels, 3), contiguous.
  u8* out;
  i64 pixels;
  const u8* table;  // (256, 256, 256, 3)
};

extern "C" __global__ void __launch_bounds__(THREADS) look_up_colours(const Job job) {
  const i64 pixel = i64{blockIdx.x} * THREADS + threadIdx.x;
  if (pixel >= job.pixels) return;
  const u8* in = job.in + 3 * pixel;
  const u8* entry = job.table + 3 * (in[0] << 16 | in[1] << 8 | in[2]);
  for (int channel = 0; channel < 3; ++channel) job.out[3 * pixel + channel] = entry[channel];
}
