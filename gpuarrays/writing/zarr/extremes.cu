// The least and the greatest finite value in each plane. gridDim.y blocks share one.
#include "../../runtime/planes.cuh"

struct Extremes {
  double low, high;

  __device__ void include(Extremes other) {
    low = other.low < low ? other.low : low;
    high = other.high > high ? other.high : high;
  }
};

struct ExtremesJob {
  Planes<In> planes;
  Extremes* out;  // For each thread block. The host has set them to (inf, -inf).
};

extern "C" __global__ void __launch_bounds__(THREADS) find_extremes(const ExtremesJob job) {
  __shared__ Extremes shares[THREADS];
  Extremes& result = job.out[blockIdx.x * gridDim.y + blockIdx.y];
  In low = 0, high = 0;
  bool found = false;
  for (i64 y = blockIdx.y; y < job.planes.height; y += gridDim.y) {
    for (i64 x = threadIdx.x; x < job.planes.width; x += THREADS) {
      const In value = job.planes.at(blockIdx.x, y, x);
      if (value - value != 0) continue;  // NaN or infinite.
      low = found && low < value ? low : value;
      high = found && high > value ? high : value;
      found = true;
    }
  }
  shares[threadIdx.x] = found ? Extremes{double(low), double(high)} : result;
  __syncthreads();
  if (threadIdx.x == 0)
    for (Extremes share : shares) result.include(share);
}
