// Walks the values of one channel. The grid's y picks the channel, and its x shares the values out.
#pragma once
#include "../pointwise/formula.cuh"

struct Values {
  Formula formula;  // Its outer axes are the channels.
  i64 length;

  __device__ Place start() const { return Formula::along(formula.outer, blockIdx.y); }
  __device__ In first() const { return formula(start()).at[0]; }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int LOADS = BATCH < 8 ? BATCH : 8;  // In flight at once, to hide their latency.
    const i64 step = i64{gridDim.x} * THREADS;
    i64 i = i64{blockIdx.x} * THREADS + threadIdx.x;
    Cursor cursor(formula, start(), i, step);
    for (; i + (LOADS - 1) * step < length; i += LOADS * step) {
      In loaded[LOADS];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) loaded[j] = formula(cursor.next()).at[0];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) visit(loaded[j]);
    }
    for (; i < length; i += step) visit(formula(cursor.next()).at[0]);
  }
};
