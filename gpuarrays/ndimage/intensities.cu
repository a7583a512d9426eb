// Adds up each channel's values over each object's runs. `intensities.py` describes the results.
#include "../runtime/numbers.cuh"
#include "runs.cuh"

template <bool FLOAT>
struct Total {
  using type = u64;
};
template <>
struct Total<true> {
  using type = double;
};
using Sum = Total<IS_FLOAT<In>>::type;

struct Job {
  Runs runs;
  const i64* first;  // The first run of each row.
  const In* values;
  i64 channels, strides[4];
  i64 shifts[2], top;  // Which two digits of a wide integer to multiply, and its highest.
  Sum* sums;           // (3, channels, rows): of the values, of their squares, and the pivot.
  u64* extremes;       // (2, channels, rows): the greatest key of minus a value, and of a value.
};

// The highest digit keeps the sign.
template <class T>
__device__ inline Sum term(T value, i64 shift, i64 top, Sum pivot) {
  if constexpr (IS_FLOAT<T>) return value - pivot;
  else if constexpr (sizeof(T) <= 2) return value;
  else return shift == top ? value >> shift : value >> shift & 0xFFFF;
}

extern "C" __global__ void __launch_bounds__(THREADS) intensities(const Job job) {
  const i64 channel = thread_number() % job.channels, plane = job.channels * job.runs.rows;
  const auto start_of = [&](Run run) {
    const i64* by = job.strides;
    return job.values + run.z * by[0] + run.y * by[1] + run.x * by[2] + channel * by[3];
  };
  i64 n = thread_number() / job.channels * BATCH;
  for (const i64 end = min(n + BATCH, job.runs.count); n < end;) {
    const i64 row = job.runs.row[n], out = channel * job.runs.rows + row;
    Sum sum = 0, squares = 0, pivot = 0;
    if constexpr (IS_FLOAT<In>) {
      const In value = *start_of(job.runs[job.first[row]]);
      pivot = value - value == 0 ? value : 0;
      if (n == job.first[row]) job.sums[2 * plane + out] = pivot;
    }
    In least = *start_of(job.runs[n]), most = least;
    for (; n < end && job.runs.row[n] == row; ++n) {
      const Run run = job.runs[n];
      const In* at = start_of(run);
#pragma unroll 4
      for (u32 k = 0; k < run.length; ++k, at += job.strides[2]) {
        const In value = __ldg(at);
        const Sum own = term(value, job.shifts[0], job.top, pivot);
        sum += own;
        squares += own * term(value, job.shifts[1], job.top, pivot);
        if (value != value || value < least) least = value;
        if (value != value || value > most) most = value;
      }
    }
    atomicAdd(job.sums + out, sum);
    atomicAdd(job.sums + plane + out, squares);
    atomicMax(job.extremes + out, key_of(-static_cast<double>(least)));
    atomicMax(job.extremes + plane + out, key_of(static_cast<double>(most)));
  }
}
