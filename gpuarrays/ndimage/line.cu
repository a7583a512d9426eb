// Correlates an array with a 1-D kernel along one axis, under SciPy's boundary modes.
#include "../runtime/numbers.cuh"

// Neighbouring results that one thread computes, so that they share its loads.
constexpr int RUN = 8;

enum Mode : i64 { REFLECT, CONSTANT, NEAREST, MIRROR, WRAP };  // As MODES in graph/boundary.py.

struct Job {
  const In* in;  // (outer, length, inner), contiguous.
  Out* out;      // (outer, count, inner), contiguous.
  i64 outer, length, count, inner;
  i64 first;            // The position under the first weight, for the first result.
  const Real* weights;  // `taps` of them, then the constant mode's value, then a divisor.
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

// Adds up a run of results from the values that next() gives, through a sliding window.
template <class Next>
__device__ inline void accumulate(const Job& job, Real* sums, Next next) {
  Real window[RUN];
#pragma unroll
  for (int j = 1; j < RUN; ++j) window[j] = next();
#pragma unroll RUN
  for (int tap = 0; tap < static_cast<int>(job.taps); ++tap) {
    const Real weight = job.weights[tap], newest = next();
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      window[j] = j + 1 < RUN ? window[(j + 1) % RUN] : newest;
      sums[j] += weight * window[j];
    }
  }
}

// The run of results from `start` on, for the line that begins at `line`.
__device__ inline void correlate_run(const Job& job, const In* line, i64 start, Real* sums) {
  i64 position = job.first + start;
  if (position >= 0 && position + job.taps + RUN - 1 <= job.length) {
    i64 at = (position - 1) * job.inner;
    accumulate(job, sums, [&] { return static_cast<Real>(line[at += job.inner]); });
  } else {
    accumulate(job, sums, [&] {
      i64 i = position++;
      if (i < 0 || i >= job.length) {
        if (job.mode == CONSTANT) return job.weights[job.taps];
        i = continued(i, job.length, job.mode);
      }
      return static_cast<Real>(line[i * job.inner]);
    });
  }
  if (const Real divisor = job.weights[job.taps + 1]; divisor != 1)
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] /= divisor;
}

extern "C" __global__ void __launch_bounds__(THREADS) correlate_line(const Job job) {
  const i64 thread = i64{blockIdx.x} * THREADS + threadIdx.x, runs = (job.count + RUN - 1) / RUN;
  const i64 run = thread / job.inner, column = thread - run * job.inner;
  const i64 outer = run / runs, start = (run - outer * runs) * RUN;
  if (outer >= job.outer) return;

  Real sums[RUN] = {};
  correlate_run(job, job.in + outer * job.length * job.inner + column, start, sums);
  Out* out = job.out + (outer * job.count + start) * job.inner + column;
#pragma unroll
  for (int j = 0; j < RUN; ++j)
    if (start + j < job.count) out[j * job.inner] = cast<Out>(sums[j]);
}
