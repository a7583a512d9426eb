// What the two kernels for a single axis share. `line.py` chooses between them.
#pragma once
#include "correlate.cuh"

// Neighbouring results that one thread computes. `row.cu` needs a prime. As in `line.py`.
constexpr int RUN = sizeof(Real) == 4 ? 17 : 11;

struct Job {
  const In* in;  // (outer, axis.length, inner), contiguous.
  Out* out;      // (outer, axis.count, inner), contiguous.
  const Weights<RUN - 1>* weights;
  i64 outer, inner;
  i64 pieces;  // How many runs a line is cut into, or how many stretches a row.
  Axis axis;
  double divisor;
};

__device__ inline Real value_at(const Job& job, const In* line, const Walk& walk) {
  const Real value = line[walk.source() * job.inner];
  return walk.outside() && job.axis.mode == CONSTANT ? static_cast<Real>(job.axis.cval) : value;
}

// `accumulate` for a line whose values `next(wanted)` gives one by one.
template <class Next>
__device__ inline void accumulate(const Job& job, Next next, Real (&sums)[RUN]) {
  const auto fill = [&](Real* values, int count, int room) {
#pragma unroll
    for (int j = 0; j < room; ++j) values[j] = next(j < count);
  };
  accumulate(fill, job.weights, static_cast<int>(job.axis.taps), sums);
}
