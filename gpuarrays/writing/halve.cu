// Halves planes, or volumes along z too. blockIdx.x is a row of the result.
// An odd edge is repeated, and so is each value along y or x if that axis is not halved.
#include "../runtime/numbers.cuh"
#include "../runtime/planes.cuh"

struct HalveJob {
  Planes<In> planes;
  i64 depth;         // How many of the planes make a volume.
  i64 down, across;  // 2 if y, or x, is halved, and else 1.
  In* out;           // Contiguous.
};

// Each value is divided before it is added, so that nothing overflows. Integers are rounded half to
// even, exactly. Floats are added along z, then y, then x.
struct Mean {
  template <class T, int N>
  __device__ static T of(T (&values)[N]) {
    if constexpr (IS_FLOAT<T>) {
      for (T& value : values) value /= N;
      for (int half = N / 2; half; half /= 2) {
        for (int n = 0; n < half; n++) values[n] += values[n + half];
      }
      return values[0];
    } else {
      constexpr int BITS = N == 4 ? 2 : 3;
      int parts = 0;
      T floor = 0;
      for (const T value : values) parts += value & (N - 1), floor += value >> BITS;
      floor += parts >> BITS;
      return floor + ((parts & (N - 1)) + (floor & 1) > N / 2);
    }
  }
};

// The commonest, and of those the first.
struct Mode {
  template <class T, int N>
  __device__ static T of(T (&values)[N]) {
    T best = values[0];
    int most = 0;
#pragma unroll
    for (int n = 0; n < N - 1; n++) {
      int repeats = 0;
#pragma unroll
      for (int later = n + 1; later < N; later++) repeats += values[later] == values[n];
      if (repeats > most) best = values[n], most = repeats;
    }
    return best;
  }
};

// PLANES is how many planes make one.
template <class Reduce, int PLANES>
__device__ inline void halve(const HalveJob& job) {
  const Planes<In>& in = job.planes;
  const i64 height = job.down == 2 ? (in.height + 1) / 2 : in.height;
  const i64 width = job.across == 2 ? (in.width + 1) / 2 : in.width;
  const i64 y0 = blockIdx.x % height * job.down, y1 = min(y0 + job.down, in.height) - 1;
  i64 z0 = blockIdx.x / height, z1 = z0;
  if constexpr (PLANES == 2) {
    const i64 depth = (job.depth + 1) / 2, first = z0 / depth * job.depth;
    z0 = first + z0 % depth * 2;
    z1 = min(z0 + 2, first + job.depth) - 1;
  }
  for (i64 x = threadIdx.x; x < width; x += THREADS) {
    const i64 x0 = x * job.across, x1 = min(x0 + job.across, in.width) - 1;
    In values[4 * PLANES];
#pragma unroll
    for (int n = 0; n < 4 * PLANES; n++) {
      values[n] = in.at(n & 4 ? z1 : z0, n & 2 ? y1 : y0, n & 1 ? x1 : x0);
    }
    job.out[blockIdx.x * width + x] = Reduce::of(values);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) halve_planes_by_mean(const HalveJob job) {
  halve<Mean, 1>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) halve_planes_by_mode(const HalveJob job) {
  halve<Mode, 1>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) halve_volumes_by_mean(const HalveJob job) {
  halve<Mean, 2>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) halve_volumes_by_mode(const HalveJob job) {
  halve<Mode, 2>(job);
}
