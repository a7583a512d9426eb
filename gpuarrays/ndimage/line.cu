// Correlates along any axis. Neighbouring threads take neighbouring lines, straight from memory.
#include "line.cuh"

// As `accumulate`, for the few runs that reach past an end. Unrolled, it would be most of the code.
__device__ inline void accumulate_at_edge(const Job& job, Walk next, Real* sums) {
  const Real* weights = reinterpret_cast<const Real*>(job.weights);
  Real window[RUN];
#pragma unroll
  for (int j = 1; j < RUN; ++j) window[j] = next();
#pragma unroll 1
  for (int tap = 0; tap < static_cast<int>(job.taps); ++tap) {
#pragma unroll
    for (int j = 0; j < STEP; ++j) window[j] = window[j + 1];
    window[STEP] = next();
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] += weights[tap] * window[j];
  }
}

// Thread blocks on a multiprocessor. Narrow pixels gain from more than the compiler, at 0, allows.
constexpr int RESIDENT = sizeof(In) < 4 && sizeof(Real) == 4 ? 6 : 0;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) correlate_line(const Job job) {
  const i64 thread = i64{blockIdx.x} * THREADS + threadIdx.x;
  const i64 run = thread / job.inner, column = thread - run * job.inner;
  const i64 outer = run / job.pieces, start = (run - outer * job.pieces) * RUN;
  if (outer >= job.outer) return;

  const In* line = job.in + outer * job.length * job.inner + column;
  const i64 from = job.first + start;
  Real sums[RUN] = {};
  if (from >= 0 && from + job.taps + RUN - 1 <= job.length)
    accumulate(job, line + from * job.inner, job.inner, sums);
  else
    accumulate_at_edge(job, Walk(job, line, from), sums);
  divide(job, sums);

  Out* out = job.out + (outer * job.count + start) * job.inner + column;
  const int results = static_cast<int>(min(job.count - start, i64{RUN}));
#pragma unroll
  for (int j = 0; j < RUN; ++j, out += job.inner)
    if (j < results) *out = cast<Out>(sums[j]);
}
