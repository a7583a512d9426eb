// What the two kernels that correlate with 1-D weights share. `line.py` chooses between them.
#pragma once
#include "../runtime/numbers.cuh"

// Neighbouring results that one thread computes, so that they share its loads.
// `row.cu` needs a prime. `line.py` has the same numbers.
constexpr int RUN = sizeof(Real) == 4 ? 17 : 11;
// Taps that are applied at a time: as many as renew the whole window of values.
constexpr int STEP = RUN - 1;

enum Mode : i64 { REFLECT, CONSTANT, NEAREST, MIRROR, WRAP };  // As MODES in graph/boundary.py.

struct alignas(16) Weights {
  Real at[STEP];
};

struct Job {
  const In* in;  // (outer, length, inner), contiguous.
  Out* out;      // (outer, count, inner), contiguous.
  i64 outer, length, count, inner;
  i64 pieces;              // How many runs a line is cut into, or how many stretches a row.
  i64 first;               // The position under the first weight, for the first result.
  const Weights* weights;  // `taps` of them, padded to a whole step.
  i64 taps;
  Mode mode;
  double cval, divisor;
};

// Reads a line from any position on, continued past its ends as SciPy's modes have it.
class Walk {
  const Job& job;
  const In* line;
  i64 position, period = 0;

 public:
  __device__ Walk(const Job& job, const In* line, i64 from) : job(job), line(line), position(from) {
    if (job.mode == WRAP) period = job.length;
    if (job.mode == REFLECT) period = 2 * job.length;
    if (job.mode == MIRROR) period = 2 * job.length - 2;
    if (period) position %= period;
    if (position < 0) position += period;
  }

  __device__ Real operator()() {
    i64 i = position;
    if (++position == period) position = 0;
    const bool outside = i < 0 || i >= job.length;
    if (outside) i = period ? period - i - (job.mode == REFLECT) : i < 0 ? 0 : job.length - 1;
    const Real value = static_cast<Real>(line[i * job.inner]);
    return outside && job.mode == CONSTANT ? static_cast<Real>(job.cval) : value;
  }
};

// Applies up to STEP taps. The loads come first, so that they are all in flight together.
template <class T, class Stride>
__device__ inline void step(const Weights weights, int taps, const T*& in, Stride stride,
                            Real* window, Real* sums) {
  decltype(+*in) fresh[STEP] = {};  // Widened, or the compiler packs bytes together.
#pragma unroll
  for (int tap = 0; tap < STEP; ++tap, in += stride) {
    if (tap % 4 == 1 && tap >= taps) break;  // Spares a short remainder most of the addresses.
    if (tap < taps) fresh[tap] = *in;
  }
#pragma unroll
  for (int tap = 0; tap < STEP; ++tap) {
    if (tap >= taps) return;
    window[STEP + tap] = static_cast<Real>(fresh[tap]);
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] += weights.at[tap] * window[tap + j];
  }
#pragma unroll
  for (int j = 0; j < STEP; ++j) window[j] = window[STEP + j];
}

// Adds up a run of results, tap by tap, from `taps + RUN - 1` values that lie `stride` apart.
template <class T, class Stride>
__device__ inline void accumulate(const Job& job, const T* in, Stride stride, Real* sums) {
  Real window[2 * STEP];
#pragma unroll
  for (int j = 0; j < STEP; ++j, in += stride) window[j] = static_cast<Real>(*in);
  const Weights* weights = job.weights;
  int left = static_cast<int>(job.taps);
#pragma unroll 1
  for (; left >= STEP; left -= STEP) step(*weights++, STEP, in, stride, window, sums);
  if (left) step(*weights, left, in, stride, window, sums);
}

__device__ inline void divide(const Job& job, Real* sums) {
  if (job.divisor == 1) return;
#pragma unroll
  for (int j = 0; j < RUN; ++j) sums[j] /= static_cast<Real>(job.divisor);
}
