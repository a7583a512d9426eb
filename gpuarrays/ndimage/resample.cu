// Resizes images by tables of taps. blockIdx.x is a row of the result.
#include "../runtime/numbers.cuh"

struct Taps {
  const i64* indices;  // (count, results), as are the weights.
  const Real* weights;
  i64 count, results;
};

struct ResizeJob {
  const In* in;  // (planes, height, width, samples), as is `out`. Both are contiguous.
  i64 height, width, samples;
  Taps down, across;
  In* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) resize(const ResizeJob job) {
  const Taps &down = job.down, &across = job.across;
  const i64 pitch = job.width * job.samples, y = blockIdx.x % down.results;
  const In* plane = job.in + blockIdx.x / down.results * job.height * pitch;
  for (i64 x = threadIdx.x; x < across.results; x += THREADS) {
    for (i64 sample = 0; sample < job.samples; ++sample) {
      Real sum = 0;
      for (i64 i = x; i < across.count * across.results; i += across.results) {
        const In* column = plane + across.indices[i] * job.samples + sample;
        Real part = 0;
        for (i64 j = y; j < down.count * down.results; j += down.results) {
          part += column[down.indices[j] * pitch] * down.weights[j];
        }
        sum += part * across.weights[i];
      }
      job.out[(blockIdx.x * across.results + x) * job.samples + sample] = cast<In>(sum);
    }
  }
}
