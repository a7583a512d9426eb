// Stores a formula's values. The last of its arrays are the outputs, one for each part.
#include "formula.cuh"

struct Job {
  Formula formula;
  i64 size;
};

extern "C" __global__ void __launch_bounds__(THREADS) evaluate(const Job job) {
  const Formula& formula = job.formula;
  const i64 first = i64{blockIdx.x} * BATCH * THREADS + threadIdx.x;
  const auto place = [&](int j) { return Formula::along(formula.inner, first + j * THREADS); };
  // The stores come last, so that the loads are all in flight together.
  Parts values[BATCH];
#pragma unroll
  for (int j = 0; j < BATCH; ++j)
    if (first + j * THREADS < job.size) values[j] = formula(place(j));
#pragma unroll
  for (int j = 0; j < BATCH; ++j) {
    if (first + j * THREADS >= job.size) return;
#pragma unroll
    for (int n = 0; n < PARTS; ++n) formula.array<In>(ARRAYS - PARTS + n, place(j)) = values[j].at[n];
  }
}
