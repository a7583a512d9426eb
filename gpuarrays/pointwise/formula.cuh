// Computes a formula at any place. `code.py` fills the struct, and writes what comes before this:
// ARRAYS, CONSTANTS, OUTER, INNER, PARTS, BATCH and STEPS. A value of the formula is an In.
#pragma once
#include "ufuncs.cuh"

// A byte offset into each array.
struct Place {
  i64 in[ARRAYS];
};

struct Axis {
  i64 length;
  u64 reciprocal;  // Of the length, in units of 2^-64 and rounded down.
  Place stride;
};

// A pixel's channels are computed together, since they share steps.
struct Parts {
  In at[PARTS];
};

struct Formula {
  Axis outer[OUTER], inner[INNER];
  char* arrays[ARRAYS];
  u64 constants[CONSTANTS];

  // An index counts the places along some axes, in C order.
  template <int AXES>
  __device__ static Place along(const Axis (&axes)[AXES], i64 index, Place place = {}) {
#pragma unroll
    for (int axis = AXES - 1; axis >= 0; --axis) {
      const i64 length = axes[axis].length;
      i64 above = axis ? __umul64hi(index, axes[axis].reciprocal) : 0, own = index - above * length;
      if (axis && own >= length) ++above, own -= length;
#pragma unroll
      for (int n = 0; n < ARRAYS; ++n) place.in[n] += own * axes[axis].stride.in[n];
      index = above;
    }
    return place;
  }

  template <class T>
  __device__ T& array(int n, const Place& place) const {
    return *reinterpret_cast<T*>(arrays[n] + place.in[n]);
  }

  template <class T>
  __device__ T constant(int n) const {
    return from_bits<T>(constants[n]);
  }

  __device__ Parts operator()(const Place& place) const { STEPS }
};

// Goes along the inner axes in equal steps.
class Cursor {
  const Formula& formula;
  const Place start;
  const i64 step;
  i64 index;
  Place place;

 public:
  __device__ Cursor(const Formula& formula, Place start, i64 index, i64 step)
      : formula(formula), start(start), step(step), index(index) {
    place = Formula::along(formula.inner, index, start);
  }

  __device__ Place next() {
    const Place here = place;
    index += step;
    place = INNER == 1 ? Formula::along(formula.inner, step, place)
                       : Formula::along(formula.inner, index, start);
    return here;
  }
};
