// How an array continues past its edges.
#pragma once
#include "../runtime/kernel.cuh"

enum Mode : i64 { REFLECT, CONSTANT, NEAREST, MIRROR, WRAP };  // As MODES in boundary.py.

// Goes along an axis from any position on, continued past its ends as SciPy's modes have it.
class Walk {
  const i64 length;
  const Mode mode;
  i64 position, period = 0;

 public:
  __device__ Walk(i64 length, Mode mode, i64 from) : length(length), mode(mode), position(from) {
    if (mode == WRAP) period = length;
    if (mode == REFLECT) period = 2 * length;
    if (mode == MIRROR) period = 2 * length - 2;
    if (period) position %= period;
    if (position < 0) position += period;
  }

  __device__ bool outside() const { return position < 0 || position >= length; }

  // Where the value lies. In the place of a constant, that is the nearest end.
  __device__ i64 source() const {
    if (!outside()) return position;
    if (period) return period - position - (mode == REFLECT);
    return position < 0 ? 0 : length - 1;
  }

  __device__ void advance() {
    if (++position == period) position = 0;
  }
};
