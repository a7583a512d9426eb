// Correlates along any axis. Neighbouring threads take neighbouring lines, straight from memory.
#include "line.cuh"

// As `accumulate`, for the few runs that reach past an end. Unrolled, it would be most of the code.
__device__ inline void accumulate_at_edge(const Job& job, const In* line, i64 from, Real* sums) {
  Walk walk(job.axis.length, job.axis.mode, from);
  const auto next = [&] {
    const Real value = value_at(job, line, walk);
    walk.advance();
    return value;
  };
  const Real* weights = reinterpret_cast<const Real*>(job.weights) + RUN - 2;
  Real window[RUN];
#pragma unroll
  for (int j = 1; j < RUN; ++j) window[j] = next();
#pragma unroll 1
  for (int tap = 0; tap < static_cast<int>(job.axis.taps); ++tap) {
#pragma unroll
    for (int j = 1; j < RUN; ++j) window[j - 1] = window[j];
    window[RUN - 1] = next();
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] += weights[tap] * window[j];
  }
}

// Thread blocks on a multiprocessor. Narrow pixels gain from more than the compiler, at 0, allows.
constexpr int RESIDENT = sizeof(In) < 4 && sizeof(Real) == 4 ? 6 : 0;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) correlate_line(const Job job) {
  const Axis& axis = job.axis;
  const i64 thread = i64{blockIdx.x} * THREADS + threadIdx.x;
  const i64 run = thread / job.inner, column = thread - run * job.inner;
  const i64 outer = run / job.pieces, start = (run - outer * job.pieces) * RUN;
  if (outer >= job.outer) return;

  const In* in = job.in + outer * axis.length * job.inner + column;
  const i64 from = axis.first + start;
  Real sums[RUN] = {};
  if (from >= 0 && from + axis.taps + RUN - 1 <= axis.length) {
    in += (from - 1) * job.inner;
    const auto next = [&](bool wanted) { return Real(*(wanted ? in += job.inner : in)); };
    accumulate(job, next, sums);
  } else {
    accumulate_at_edge(job, in, from, sums);
  }
  divide(sums, job.divisor);

  Out* out = job.out + (outer * axis.count + start) * job.inner + column;
  const int results = static_cast<int>(min(axis.count - start, i64{RUN}));
#pragma unroll
  for (int j = 0; j < RUN; ++j, out += job.inner)
    if (j < results) *out = cast<Out>(sums[j]);
}
