// Combines each value's neighbours with their weights or heights. The caller has padded the input.
#include "../runtime/numbers.cuh"

struct Job {
  const In* in;  // The first corner of the first result's window.
  In* out;       // Contiguous.
  i64 size, ndim;
  const i64* layout;   // `ndim` lengths, `ndim` strides of the input, and `count` offsets into it.
  i64 count;
  const Real* values;  // For each offset, its weight or its height.
  i64 largest;
};

// Stores what reduce(neighbour) returns, where neighbour(k) is the value at the k-th offset.
template <class Reduce>
__device__ inline void for_each_result(const Job& job, Reduce reduce) {
  const i64 result = i64{blockIdx.x} * THREADS + threadIdx.x;
  if (result >= job.size) return;
  const i64 *lengths = job.layout, *strides = lengths + job.ndim, *offsets = strides + job.ndim;
  i64 rest = result, corner = 0;
  for (i64 axis = job.ndim - 1; axis > 0; --axis) {
    const i64 above = rest / lengths[axis];
    corner += (rest - above * lengths[axis]) * strides[axis];
    rest = above;
  }
  corner += rest * strides[0];
  job.out[result] = reduce([&](int k) { return job.in[corner + offsets[k]]; });
}

extern "C" __global__ void __launch_bounds__(THREADS) weighted_sum(const Job job) {
  for_each_result(job, [&](auto neighbour) {
    Real sum = 0;
    for (int k = 0; k < job.count; ++k) sum += job.values[k] * neighbour(k);
    return cast<In>(sum);
  });
}

// The largest or the smallest. NaN wins either way.
extern "C" __global__ void __launch_bounds__(THREADS) extreme(const Job job) {
  for_each_result(job, [&](auto neighbour) {
    In best{};
    for (int k = 0; k < job.count; ++k) {
      const In value = cast<In>(neighbour(k) + job.values[k]);
      if (k == 0 || value != value || (job.largest ? value > best : value < best)) best = value;
    }
    return best;
  });
}
