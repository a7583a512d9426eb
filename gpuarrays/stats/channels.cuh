// Walks the values of one channel. The grid's y picks the channel, and its x shares the values out.
#pragma once
#include "../pointwise/formula.cuh"

struct Values {
  Formula formula;  // Its outer axes are the channels. A second part says what is selected.
  i64 length;

  __device__ Place start() const { return Formula::along(formula.outer, blockIdx.y); }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const auto take = [&](const Parts& parts) {
      if (PARTS == 1 || parts.at[PARTS - 1] != 0) visit(parts.at[0]);
    };
    constexpr int LOADS = BATCH < 8 ? BATCH : 8;  // In flight at once, to hide their latency.
    const i64 step = i64{gridDim.x} * THREADS;
    i64 i = i64{blockIdx.x} * THREADS + threadIdx.x;
    Cursor cursor(formula, start(), i, step);
    for (; i + (LOADS - 1) * step < length; i += LOADS * step) {
      Parts loaded[LOADS];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) loaded[j] = formula(cursor.next());
#pragma unroll
      for (int j = 0; j < LOADS; ++j) take(loaded[j]);
    }
    for (; i < length; i += step) take(formula(cursor.next()));
  }
};
