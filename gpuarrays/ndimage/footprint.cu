// Combines each value's neighbours. The caller has padded the input, so there are no edges here.
#include "../runtime/numbers.cuh"

struct Job {
  const In* in;  // The value under the first result.
  In* out;       // Contiguous.
  i64 size, ndim;
  const i64* layout;   // `ndim` lengths, `ndim` strides of the input, and `count` offsets into it.
  i64 count;
  const Real* values;  // For each offset, its weight or its height. May be null.
  i64 parameter;
};

// Stores what reduce(neighbour) returns, where neighbour(k) is the value at the k-th offset.
template <class Reduce>
__device__ inline void for_each_result(const Job& job, Reduce reduce) {
  const i64 result = i64{blockIdx.x} * THREADS + threadIdx.x;
  if (result >= job.size) return;
  const i64 *lengths = job.layout, *strides = lengths + job.ndim, *offsets = strides + job.ndim;
  i64 rest = result, centre = 0;
  for (i64 axis = job.ndim - 1; axis > 0; --axis) {
    const i64 above = rest / lengths[axis];
    centre += (rest - above * lengths[axis]) * strides[axis];
    rest = above;
  }
  centre += rest * strides[0];
  job.out[result] = reduce([&](int k) { return job.in[centre + offsets[k]]; });
}

extern "C" __global__ void __launch_bounds__(THREADS) weighted_sum(const Job job) {
  for_each_result(job, [&](auto neighbour) {
    Real sum = 0;
    for (int k = 0; k < job.count; ++k) sum += job.values[k] * neighbour(k);
    return cast<In>(sum);
  });
}

// The largest if the parameter is set, and else the smallest. NaN wins either way.
extern "C" __global__ void __launch_bounds__(THREADS) extreme(const Job job) {
  for_each_result(job, [&](auto neighbour) {
    In best{};
    for (int k = 0; k < job.count; ++k) {
      const In value = job.values ? cast<In>(neighbour(k) + job.values[k]) : neighbour(k);
      if (k == 0 || value != value || (job.parameter ? value > best : value < best)) best = value;
    }
    return best;
  });
}

// The value whose rank is the parameter. It bisects the range of keys, and moves each bound on to
// a key that occurs, so it takes about log2(count) rounds and no memory, whatever the type.
extern "C" __global__ void __launch_bounds__(THREADS) ranked(const Job job) {
  for_each_result(job, [&](auto neighbour) {
    Key<In> low = LAST_KEY<In>, high = 0;
    for (int k = 0; k < job.count; ++k) {
      const Key<In> key = key_of(neighbour(k));
      low = min(low, key), high = max(high, key);
    }
    while (low < high) {
      const Key<In> middle = low + (high - low) / 2;
      Key<In> below = low, above = high;
      int at_most = 0;
      for (int k = 0; k < job.count; ++k) {
        const Key<In> key = key_of(neighbour(k));
        if (key <= middle) ++at_most, below = max(below, key);
        else above = min(above, key);
      }
      if (at_most > job.parameter) high = below;
      else low = above;
    }
    return value_of<In>(low);
  });
}
