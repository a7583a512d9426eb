// Walks the values of one channel. The grid's y picks the channel, and its x shares the values out.
#pragma once
#include "../runtime/numbers.cuh"

struct Values {
  const In* data;
  i64 length, value_stride, channel_stride;

  __device__ In operator[](i64 i) const {
    return data[blockIdx.y * channel_stride + i * value_stride];
  }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    constexpr int LOADS = 8;  // In flight at once, to hide their latency.
    const i64 step = i64{gridDim.x} * THREADS;
    i64 i = i64{blockIdx.x} * THREADS + threadIdx.x;
    for (; i + (LOADS - 1) * step < length; i += LOADS * step) {
      In loaded[LOADS];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) loaded[j] = (*this)[i + j * step];
#pragma unroll
      for (int j = 0; j < LOADS; ++j) visit(loaded[j]);
    }
    for (; i < length; i += step) visit((*this)[i]);
  }
};
