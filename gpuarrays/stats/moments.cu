// Each thread block's share of a channel's sum, sum of squares, minimum and maximum.
#include "channels.cuh"

struct Share {
  double shift;  // Taken off every value, so that the squares lose nothing to a large mean.
  double sum, squares, low, high;

  __device__ void add(const Share& other) {
    sum += other.sum, squares += other.squares;
    low = min(low, other.low), high = max(high, other.high);
  }
};

struct Job {
  Values values;
  Share* shares;  // (channels, thread blocks)
};

extern "C" __global__ void __launch_bounds__(THREADS) moments(const Job job) {
  __shared__ Share shares[THREADS];
  const In first = job.values.first();
  const double shift = first - first == 0 ? first : 0;
  double sum = 0, squares = 0;
  In low = first, high = first;
  job.values.for_each([&](In value) {
    const double deviation = value - shift;
    sum += deviation, squares += deviation * deviation;
    low = value < low ? value : low, high = value > high ? value : high;
  });

  shares[threadIdx.x] = {shift, sum, squares, static_cast<double>(low), static_cast<double>(high)};
  for (unsigned half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) shares[threadIdx.x].add(shares[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) job.shares[i64{blockIdx.y} * gridDim.x + blockIdx.x] = shares[0];
}
