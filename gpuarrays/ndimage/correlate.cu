// Correlates an array with a 1-D kernel along one axis, under SciPy's boundary modes.
#include "../runtime/kernel.cuh"

// Neighbouring results that one thread computes, so that they share its loads.
constexpr int RUN = 8;

enum Mode : i64 { REFLECT, CONSTANT, NEAREST, MIRROR, WRAP };  // As MODES in correlate.py.

template <class T>
struct Job {
  const T* in;  // (outer, length, inner), contiguous.
  T* out;
  i64 outer, length, inner;
  const T* weights;  // `taps` of them, centred, and then the constant mode's value.
  i64 taps;
  Mode mode;
};

__device__ inline i64 modulo(i64 value, i64 period) { return (value % period + period) % period; }

// The position whose value continues a line at `i`, which lies outside it.
__device__ i64 continued(i64 i, i64 length, Mode mode) {
  if (mode == WRAP) return modulo(i, length);
  if (mode == NEAREST || length == 1) return i < 0 ? 0 : length - 1;
  const bool repeats_edge = mode == REFLECT;
  const i64 period = 2 * length - (repeats_edge ? 0 : 2);
  i = modulo(i, period);
  return i < length ? i : period - i - repeats_edge;
}

// Adds up a run of results from value(0), value(1), ..., through a sliding window.
template <class T, class Value>
__device__ inline void accumulate(const Job<T>& job, T* sums, Value value) {
  T window[RUN];
#pragma unroll
  for (int j = 1; j < RUN; ++j) window[j] = value(j - 1);
#pragma unroll RUN
  for (i64 tap = 0; tap < job.taps; ++tap) {
    const T weight = job.weights[tap], newest = value(tap + RUN - 1);
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      window[j] = j + 1 < RUN ? window[(j + 1) % RUN] : newest;
      sums[j] += weight * window[j];
    }
  }
}

template <class T>
__device__ void correlate(const Job<T>& job) {
  const i64 thread = i64{blockIdx.x} * THREADS + threadIdx.x, runs = (job.length + RUN - 1) / RUN;
  const i64 outer = thread / job.inner / runs, start = thread / job.inner % runs * RUN;
  if (outer >= job.outer) return;
  const i64 line = outer * job.length * job.inner + thread % job.inner;
  const T* in = job.in + line;
  const i64 first = start - job.taps / 2;

  T sums[RUN] = {};
  if (first >= 0 && first + job.taps + RUN - 1 <= job.length) {
    accumulate(job, sums, [&](i64 k) { return in[(first + k) * job.inner]; });
  } else {
    accumulate(job, sums, [&](i64 k) {
      const i64 i = first + k;
      if (i >= 0 && i < job.length) return in[i * job.inner];
      if (job.mode == CONSTANT) return job.weights[job.taps];
      return in[continued(i, job.length, job.mode) * job.inner];
    });
  }
#pragma unroll
  for (int j = 0; j < RUN; ++j)
    if (start + j < job.length) job.out[line + (start + j) * job.inner] = sums[j];
}

extern "C" __global__ void __launch_bounds__(THREADS) correlate_float32(const Job<float> job) {
  correlate(job);
}
extern "C" __global__ void __launch_bounds__(THREADS) correlate_float64(const Job<double> job) {
  correlate(job);
}
