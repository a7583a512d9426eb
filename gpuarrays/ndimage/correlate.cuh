// What the kernels that correlate with 1-D weights share. All add up in the order of the taps, so
// it does not matter to the results which of them runs.
#pragma once
#include "../graph/boundary.cuh"
#include "../runtime/numbers.cuh"

struct Axis {
  i64 length, count;  // Of the input, and of the output.
  i64 first;          // The position under the first weight, for the first result.
  i64 taps;
  Mode mode;
  double cval;
};

// Taps that are applied at a time. The first ends a group, and the others fill those after it.
template <int GROUP>
struct alignas(16) Weights {
  Real at[GROUP];
};

// Applies up to a group of taps, and moves the window on by as many values.
template <int RUN, int GROUP, class Fill>
__device__ inline void apply(Fill& fill, const Weights<GROUP> weights, int taps, Real* window,
                             Real (&sums)[RUN]) {
  // A short remainder takes fewer loads. With no branch among them, all are in flight together.
  if (taps <= 4) fill(window + RUN, taps, 4);
  else if (taps <= 8) fill(window + RUN, taps, 8);
  else fill(window + RUN, taps, GROUP);
#pragma unroll
  for (int tap = 0; tap < GROUP; ++tap) {
    if (tap >= taps) return;
#pragma unroll
    for (int j = 0; j < RUN; ++j) sums[j] += weights.at[tap] * window[tap + 1 + j];
  }
#pragma unroll
  for (int j = 0; j < RUN; ++j) window[j] = window[GROUP + j];
}

// Computes a run of neighbouring results, which share their loads.
// `fill(values, count, room)` gives the line's next `count` values, and may use all the room.
template <int RUN, int GROUP, class Fill>
__device__ inline void accumulate(Fill fill, const Weights<GROUP>* weights, int taps,
                                  Real (&sums)[RUN]) {
  Real window[RUN + GROUP];
  fill(window, RUN, RUN);
#pragma unroll
  for (int j = 0; j < RUN; ++j) sums[j] = Real{0} + weights->at[GROUP - 1] * window[j];
#pragma unroll(GROUP > 8 ? 1 : 2)
  for (--taps; taps >= GROUP; taps -= GROUP) apply(fill, *++weights, GROUP, window, sums);
  if (taps) apply(fill, *++weights, taps, window, sums);
}

template <int RUN>
__device__ inline void divide(Real (&sums)[RUN], double divisor) {
  if (divisor == 1) return;
#pragma unroll
  for (int j = 0; j < RUN; ++j) sums[j] /= static_cast<Real>(divisor);
}
