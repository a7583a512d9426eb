// A formula of one value, for a kernel that finds the value for itself. It makes a Real of an In.
#pragma once
#include "ufuncs.cuh"

struct Unary {
  u64 constants[CONSTANTS];

  template <class T>
  __device__ static T array(int, In value) {
    return value;
  }

  template <class T>
  __device__ T constant(int n) const {
    return from_bits<T>(constants[n]);
  }

  __device__ Real operator()(In place) const { STEPS }
};
