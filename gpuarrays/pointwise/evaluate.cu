// Stores a formula's values. The last of its arrays are the outputs, one for each part.
#include "formula.cuh"

struct Job {
  Formula formula;
  i64 size;
};

extern "C" __global__ void __launch_bounds__(THREADS) evaluate(const Job job) {
  const Formula& formula = job.formula;
  const i64 first = i64{blockIdx.x} * BATCH * THREADS + threadIdx.x;
  const int count =
      static_cast<int>(min(job.size - first + THREADS - 1, i64{BATCH * THREADS})) / THREADS;
  Cursor loads(formula, {}, first, THREADS), stores = loads;
  // The stores come last, so that the loads are all in flight together.
  Parts values[BATCH];
#pragma unroll
  for (int j = 0; j < BATCH; ++j) {
    const Place place = loads.next();
    if (j < count) values[j] = formula(place);
  }
#pragma unroll
  for (int j = 0; j < BATCH; ++j) {
    if (j >= count) return;
    const Place place = stores.next();
#pragma unroll
    for (int n = 0; n < PARTS; ++n) formula.array<In>(ARRAYS - PARTS + n, place) = values[j].at[n];
  }
}
