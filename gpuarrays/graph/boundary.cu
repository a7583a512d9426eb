// Copies a box out of a strided array, which continues past its edges as SciPy's modes have it.
// `In` is any type of the values' size. Each thread writes 16 bytes.
#include "boundary.cuh"

constexpr int MOST_AXES = 6;  // As in boundary.py.
constexpr int VALUES = 16 / sizeof(In);

struct Axis {
  i64 start, count;    // Of the box.
  i64 length, stride;  // Of the array.
};

struct Job {
  const In* in;
  In* out;  // Contiguous.
  i64 size;
  Mode mode;
  u64 cval;
  // In each `row` values of the result, those from `first` to `last` are evenly spaced in the
  // input.
  i64 row, first, last;
  i64 ndim;
  Axis axes[MOST_AXES];  // The last comes first.
};

struct alignas(16) Vector {
  In at[VALUES];
};

// Where a value of the result comes from. Null stands for the constant.
__device__ inline const In* source_of(const Job& job, u64 index) {
  const In* source = job.in;
#pragma unroll 1
  for (int n = 0; n < job.ndim; ++n) {
    const Axis axis = job.axes[n];
    const u64 above = n + 1 < job.ndim ? index / axis.count : 0;
    i64 position = axis.start + static_cast<i64>(index - above * axis.count);
    if (position < 0 || position >= axis.length) {
      if (job.mode == CONSTANT) return nullptr;
      position = Walk(axis.length, job.mode, position).source();
    }
    source += position * axis.stride, index = above;
  }
  return source;
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_box(const Job job) {
  const i64 start = (i64{blockIdx.x} * THREADS + threadIdx.x) * VALUES;
  const i64 column = start % job.row;
  const In cval = static_cast<In>(job.cval);
  __shared__ u32 uneven_count;
  __shared__ u8 uneven[THREADS];
  if (threadIdx.x == 0) uneven_count = 0;
  __syncthreads();
  if (start < job.size && column >= job.first && column + VALUES <= job.last) {
    const In* source = source_of(job, start);
    Vector vector;
#pragma unroll
    for (int j = 0; j < VALUES; ++j) vector.at[j] = source ? source[j * job.axes[0].stride] : cval;
    *reinterpret_cast<Vector*>(job.out + start) = vector;
  } else if (start < job.size) {
    uneven[atomicAdd(&uneven_count, 1u)] = threadIdx.x;
  }
  __syncthreads();
  // All threads share the ends of the rows, where each value has to be found by itself.
  for (u32 n = threadIdx.x; n < uneven_count * VALUES; n += THREADS) {
    const i64 index = (i64{blockIdx.x} * THREADS + uneven[n / VALUES]) * VALUES + n % VALUES;
    if (index >= job.size) continue;
    const In* source = source_of(job, index);
    job.out[index] = source ? *source : cval;
  }
}
