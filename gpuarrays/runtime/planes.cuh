// A view of (planes, height, width) with any strides. `planes_fields` in arrays.py fills it.
#pragma once
#include "kernel.cuh"

template <class T>
struct Planes {
  const T* data;
  i64 count, height, width;
  i64 plane_step, row_step, column_step;  // In elements.

  __device__ T at(i64 plane, i64 y, i64 x) const {
    return data[plane * plane_step + y * row_step + x * column_step];
  }
};
