// Resamples one axis by a table of weights. A thread makes one result of several lines.
#include "../runtime/numbers.cuh"

constexpr int LINES = 8;

struct ResampleJob {
  const In* in;  // (outer, length, inner), and contiguous, as is `out`.
  i64 outer, length, inner;
  i64 lanes;            // Threads along `inner`. If they are fewer, a thread's lines lie along it.
  const i64* spans;     // (2, results): each result's first pixel, and how many it has.
  const Real* weights;  // (taps, results)
  i64 results;
  Out* out;
};

// The host rounds each product, so none is fused with its sum here.
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }

extern "C" __global__ void __launch_bounds__(THREADS) resample(const ResampleJob job) {
  const u64 thread = u64{blockIdx.x} * THREADS + threadIdx.x, row = thread / job.lanes;
  const i64 lane = thread - row * job.lanes, group = row / job.results;
  const i64 result = row - group * job.results;
  const bool is_wide = job.lanes < job.inner;
  const i64 outer = is_wide ? group : group * LINES;
  if (outer >= job.outer) return;
  const i64 in_step = is_wide ? job.lanes : job.length * job.inner;
  const i64 out_step = is_wide ? job.lanes : job.results * job.inner;
  const i64 room =
      is_wide ? LINES - (lane + (LINES - 1) * job.lanes >= job.inner) : job.outer - outer;
  const int lines = room < LINES ? room : LINES;

  const In* in = job.in + (outer * job.length + job.spans[result]) * job.inner + lane;
  const Real* weight = job.weights + result;
  Real sums[LINES] = {};
#pragma unroll 1
  for (i64 taps = job.spans[job.results + result]; taps; --taps) {
    In values[LINES];
#pragma unroll
    for (int n = 0; n < LINES; ++n) values[n] = n < lines ? __ldg(in + n * in_step) : 0;
#pragma unroll
    for (int n = 0; n < LINES; ++n) sums[n] += times(Real(values[n]), *weight);
    in += job.inner, weight += job.results;
  }
  Out* out = job.out + (outer * job.results + result) * job.inner + lane;
#pragma unroll
  for (int n = 0; n < LINES; ++n) {
    if (n < lines) out[n * out_step] = cast<Out>(sums[n]);
  }
}
