// Halves planes. blockIdx.x is a row of the result, and an odd edge is repeated.
#include "../runtime/numbers.cuh"
#include "../runtime/planes.cuh"

struct HalveJob {
  Planes<In> planes;
  In* out;  // Contiguous.
};

template <class Reduce>
__device__ inline void halve(const HalveJob& job, Reduce reduce) {
  const Planes<In>& in = job.planes;
  const i64 height = (in.height + 1) / 2, width = (in.width + 1) / 2;
  const i64 plane = blockIdx.x / height;
  const i64 y0 = blockIdx.x % height * 2, y1 = min(y0 + 1, in.height - 1);
  for (i64 x = threadIdx.x; x < width; x += THREADS) {
    const i64 x0 = 2 * x, x1 = min(x0 + 1, in.width - 1);
    job.out[blockIdx.x * width + x] = reduce(in.at(plane, y0, x0), in.at(plane, y0, x1),
                                             in.at(plane, y1, x0), in.at(plane, y1, x1));
  }
}

// Quarters are added, so that nothing overflows. Integers are rounded half to even, exactly.
template <class T>
__device__ inline T mean_of(T a, T b, T c, T d) {
  if constexpr (IS_FLOAT<T>) {
    return (a / 4 + c / 4) + (b / 4 + d / 4);
  } else {
    const int quarters = (a & 3) + (b & 3) + (c & 3) + (d & 3);
    const T floor = (a >> 2) + (b >> 2) + (c >> 2) + (d >> 2) + (quarters >> 2);
    return floor + ((quarters & 3) + (floor & 1) > 2);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) halve_by_mean(const HalveJob job) {
  halve(job, [](In a, In b, In c, In d) { return mean_of(a, b, c, d); });
}

// The commonest of the four, and of those the first.
extern "C" __global__ void __launch_bounds__(THREADS) halve_by_mode(const HalveJob job) {
  halve(job, [](In a, In b, In c, In d) {
    return a == b || a == c || a == d ? a : b == c || b == d ? b : c == d ? c : a;
  });
}
