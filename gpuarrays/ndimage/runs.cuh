// The runs of a block of labels, sorted by object. `runs.py` describes the fields.
#pragma once
#include "../runtime/kernel.cuh"

struct Run {
  u32 z, y, x, length;
};

struct Runs {
  const u32 *start, *length, *row;
  i64 count, rows;
  i64 height, width;

  __device__ Run operator[](i64 n) const {
    const u32 w = static_cast<u32>(width), h = static_cast<u32>(height), line = start[n] / w;
    return {line / h, line % h, start[n] % w, length[n]};
  }
};

// A thread adds up this many runs, so that few of its additions are atomic.
constexpr int BATCH = 8;

__device__ inline i64 thread_number() { return i64{blockIdx.x} * THREADS + threadIdx.x; }
