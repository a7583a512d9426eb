// Each thread block's share of a channel's count, sum, sum of squares, minimum and maximum.
#include "channels.cuh"

struct Share {
  double shift;  // One of the values, taken off all, so that squares lose nothing to a large mean.
  double count, sum, squares, low, high;

  __device__ void add(const Share& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const double step = other.shift - shift, moved = other.sum + step * other.count;
    count += other.count, sum += moved, squares += other.squares + step * (other.sum + moved);
    low = min(low, other.low), high = max(high, other.high);
  }
};

struct Job {
  Values values;
  Share* shares;  // (channels, thread blocks)
};

extern "C" __global__ void __launch_bounds__(THREADS) moments(const Job job) {
  __shared__ Share shares[THREADS];
  double shift = 0, sum = 0, squares = 0;
  u32 count = 0;
  In low = 0, high = 0;
  job.values.for_each([&](In value) {
    const double real = value;
    if (count++ == 0) low = high = value, shift = value - value == 0 ? real : 0;
    const double deviation = real - shift;
    sum += deviation, squares += deviation * deviation;
    low = value < low ? value : low, high = value > high ? value : high;
  });

  shares[threadIdx.x] = {shift, double(count), sum, squares, double(low), double(high)};
  for (unsigned half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) shares[threadIdx.x].add(shares[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) job.shares[i64{blockIdx.y} * gridDim.x + blockIdx.x] = shares[0];
}
