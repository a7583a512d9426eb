// Combines a formula's values along its inner axes, with the ufunc COMBINE.
//
// A thread block makes `lanes` results, and has `depth` threads for each. Thread blocks along the
// grid's y each make a share of the same results.
#include "formula.cuh"

struct Job {
  Formula formula;  // Its last constant is where combining starts.
  Out* out;         // (shares, results, PARTS)
  i64 results, length;
  i64 lanes, depth;
  i64 lanes_adjoin;  // Whether neighbours in memory belong to different results.
};

template <class T>
struct Totals {
  T at[PARTS];

  template <class Others>
  __device__ void combine(const Others& others) {
#pragma unroll
    for (int n = 0; n < PARTS; ++n) at[n] = np::COMBINE(at[n], T(others.at[n]));
  }
};

template <class T>
__device__ inline Totals<T> filled(In value) {
  Totals<T> totals;
#pragma unroll
  for (int n = 0; n < PARTS; ++n) totals.at[n] = value;
  return totals;
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const Job job) {
  __shared__ Totals<Real> shared[THREADS];
  const Formula& formula = job.formula;
  const int thread = threadIdx.x, lanes = job.lanes, depth = job.depth;
  const int lane = job.lanes_adjoin ? thread % lanes : thread / depth;
  const int row = job.lanes_adjoin ? thread / lanes : thread % depth;
  const i64 result = i64{blockIdx.x} * lanes + lane;
  const bool works = lane < lanes && row < depth && result < job.results;
  const In initial = formula.constant<In>(CONSTANTS - 1);

  Totals<Real> totals = filled<Real>(initial);
  if (works) {
    const Place start = Formula::along(formula.outer, result);
    i64 i = i64{blockIdx.y} * depth * BATCH + row;
    for (; i + (BATCH - 1) * depth < job.length; i += i64{gridDim.y} * depth * BATCH) {
      Cursor cursor(formula, start, i, depth);
      // Words and single precision are enough for a batch, and much quicker.
      auto batch = filled<decltype(+initial)>(initial);
#pragma unroll
      for (int j = 0; j < BATCH; ++j) batch.combine(formula(cursor.next()));
      totals.combine(batch);
    }
    Cursor rest(formula, start, i, depth);
#pragma unroll 1
    for (; BATCH > 1 && i < job.length; i += depth) totals.combine(formula(rest.next()));
  }

  for (int half = THREADS / 2; half > 0; half /= 2) {
    if (half >= depth) continue;
    shared[thread] = totals;
    __syncthreads();
    if (works && row < half && row + half < depth)
      totals.combine(shared[thread + half * (job.lanes_adjoin ? lanes : 1)]);
    __syncthreads();
  }
  if (!works || row) return;
#pragma unroll
  for (int n = 0; n < PARTS; ++n)
    job.out[(blockIdx.y * job.results + result) * PARTS + n] = Out(totals.at[n]);
}
