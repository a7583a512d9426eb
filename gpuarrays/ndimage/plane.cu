// Correlates along y and then along x in one pass, for pixels of a few interleaved channels.
//
// A block takes a strip of RUN rows from left to right, a step at a time. The sums along y go from
// memory into a tile, where each channel of each row is a line of its own. The sums along x replace
// them there, and go out in the order of memory. The ends of the lines stay for the next step.
#include "../pointwise/unary.cuh"
#include "correlate.cuh"

// `plane.py` has the same numbers. With them, two blocks fit in the 64 KiB of a Turing GPU.
constexpr int RUN = 64 / sizeof(Real);
constexpr int VECTOR = 16 / sizeof(Real);
constexpr int PITCH = 496 + VECTOR;  // An odd number of vectors, so that rows differ in bank.
constexpr int SOURCES = 192;         // The most rows that a strip reads.
constexpr int GROUPS = 56;           // Of weights. A kernel's parameters are limited to 4 KiB.
constexpr int RESIDENT = 6;

template <class T>
struct alignas(16) Vector {
  T at[16 / sizeof(T)];
};

// Each `int` is the low half of a 64-bit field.
struct Job {
  const In* in;                         // (planes, y.length, x.length, channels), contiguous.
  Out* out;                             // (planes, y.count, x.count, channels), contiguous.
  alignas(8) int channels, reciprocal;  // The second has 16 bits after the point, rounded up.
  alignas(8) int in_pitch, out_pitch;   // The bytes in a row.
  alignas(8) int line;                  // How far the lines of a row lie apart in the tile.
  alignas(8) int step, stretch;         // The pixels in a step, and in all the steps of a block.
  alignas(8) int strips, stretches;     // In a plane, and in a strip.
  alignas(8) int x_group;               // Where the weights along x begin.
  Axis y, x;
  double divisor;
  Weights<RUN> weights[GROUPS];
  Unary steps;  // Each value goes through these first.
};

// With integers, this is one instruction. With pointers, it is three.
template <class T>
__device__ inline T* below(T* at, int rows, int pitch) {
  return static_cast<T*>(
      __cvta_global_to_generic(__cvta_generic_to_global(at) + i64{rows} * pitch));
}

__device__ inline bool outside(const Axis& axis, int position) {
  return static_cast<u32>(position) >= static_cast<u32>(axis.length);
}

__device__ inline int source_of(const Axis& axis, int position) {
  return outside(axis, position) ? int(Walk(axis.length, axis.mode, position).source()) : position;
}

struct Strip {
  const Job& job;
  Real* tile;
  const Vector<int>* sources;  // Where the rows lie that the weights along y reach.
  const In* plane;
  int first;    // The position of the first of those rows.
  bool padded;  // Whether any of them is the constant.

  __device__ int over_channels(int n) const { return n * job.reciprocal >> 16; }

  __device__ void sum_column(const In* column, Real (&sums)[RUN]) const {
    const Vector<int>* next = sources;
    int position = first;
    const auto fill = [&](Real* values, int, int room) {
#pragma unroll
      for (int j = 0; j < room; j += 4) {
        const Vector<int> rows = *next++;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          values[j + k] = job.steps(*below(column, rows.at[k], job.in_pitch));
      }
      if (!padded) return;
#pragma unroll
      for (int j = 0; j < room; ++j)
        if (outside(job.y, position++)) values[j] = static_cast<Real>(job.y.cval);
    };
    accumulate(fill, job.weights, static_cast<int>(job.y.taps), sums);
  }

  // Fills the lines from `begin` to `end`. Their first place stands for the position `left`.
  __device__ void along_y(int left, int begin, int end) const {
#pragma unroll 1
    for (int round = begin * job.channels; round < end * job.channels; round += THREADS) {
      const int at = round + threadIdx.x;
      if (at >= end * job.channels) continue;
      const int pixel = over_channels(at), channel = at - pixel * job.channels;
      Real* const own = tile + channel * job.line + pixel;
      if (outside(job.x, left + pixel) && job.x.mode == CONSTANT) {
#pragma unroll 1
        for (int j = 0; j < RUN; ++j) own[j * PITCH] = static_cast<Real>(job.x.cval);
        continue;
      }
      Real sums[RUN];
      sum_column(plane + (source_of(job.x, left + pixel) * job.channels + channel), sums);
#pragma unroll
      for (int j = 0; j < RUN; ++j) own[j * PITCH] = sums[j];
    }
  }

  __device__ void sum_line(const Real* line, Real (&sums)[RUN]) const {
    const Vector<Real>* next = reinterpret_cast<const Vector<Real>*>(line);
    const auto fill = [&](Real* values, int count, int room) {
#pragma unroll
      for (int j = 0; j < room; j += VECTOR) {
        if (j >= count) break;
        const Vector<Real> vector = *next++;
#pragma unroll
        for (int k = 0; k < VECTOR; ++k) values[j + k] = vector.at[k];
      }
    };
    accumulate(fill, job.weights + job.x_group, static_cast<int>(job.x.taps), sums);
    divide(sums, job.divisor);
  }

  // A line's runs come in order, so none overwrites what a later round reads.
  __device__ void along_x(int pixels) const {
    const int runs = (pixels + RUN - 1) / RUN * job.channels;  // In a row.
#pragma unroll 1
    for (int round = 0; round < runs; round += THREADS / RUN) {
      const int at = round + threadIdx.x / RUN;
      const int run = over_channels(at), channel = at - run * job.channels;
      const int own = threadIdx.x % RUN * PITCH + channel * job.line + run * RUN;
      Real sums[RUN];
      if (at < runs) sum_line(tile + own, sums);
      __syncthreads();
      if (at >= runs) continue;
#pragma unroll
      for (int j = 0; j < RUN; j += VECTOR) {
        Vector<Real> vector;
#pragma unroll
        for (int k = 0; k < VECTOR; ++k) vector.at[k] = sums[j + k];
        *reinterpret_cast<Vector<Real>*>(tile + own + j) = vector;
      }
    }
  }

  __device__ void write(Out* corner, int rows, int pixels) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < pixels * job.channels; at += THREADS) {
      const int pixel = over_channels(at);
      const Real* own = tile + (at - pixel * job.channels) * job.line + pixel;
      const auto put = [&](int j) {
        *below(corner + at, j, job.out_pitch) = cast<Out>(own[j * PITCH]);
      };
      if (rows >= RUN) {
#pragma unroll
        for (int j = 0; j < RUN; ++j) put(j);
      } else {
#pragma unroll 1
        for (int j = 0; j < rows; ++j) put(j);
      }
    }
  }

  // Moves what follows a step to the start of each line.
  __device__ void carry(int reach) const {
#pragma unroll 1
    for (int at = threadIdx.x; at < RUN * job.channels; at += THREADS) {
      auto* const own =
          reinterpret_cast<Vector<Real>*>(tile + at % RUN * PITCH + at / RUN * job.line);
#pragma unroll 1
      for (int j = 0; j * VECTOR < reach; ++j) own[j] = own[job.step / VECTOR + j];
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) correlate_plane(const Job job) {
  alignas(16) __shared__ Real tile[RUN * PITCH];
  __shared__ Vector<int> sources[SOURCES / 4];
  const Axis &y = job.y, &x = job.x;
  // Neighbouring blocks lie one below the other, and find each other's rows in the cache.
  const int top = blockIdx.x % job.strips * RUN, plane = blockIdx.x / job.strips / job.stretches;
  const int start = blockIdx.x / job.strips % job.stretches * job.stretch;
  const int stop = min(start + job.stretch, static_cast<int>(x.count));
  const int first = static_cast<int>(y.first) + top, rows = static_cast<int>(y.taps) + RUN - 1;
  const int reach = static_cast<int>(x.taps) - 1;
  const bool padded = y.mode == CONSTANT && (outside(y, first) || outside(y, first + rows - 1));
  const Strip strip{job,   tile,  sources, job.in + plane * y.length * x.length * job.channels,
                    first, padded};
  Out* const out = job.out + (plane * y.count + top) * x.count * job.channels;

#pragma unroll 1
  for (int at = threadIdx.x; at < (rows + RUN - 1) / RUN * RUN; at += THREADS)
    sources[at / 4].at[at % 4] = source_of(y, first + at);
#pragma unroll 1
  for (int left = start; left < stop; left += job.step) {
    const int pixels = min(stop - left, job.step);
    __syncthreads();
    strip.along_y(static_cast<int>(x.first) + left, left == start ? 0 : reach, pixels + reach);
    __syncthreads();
    strip.along_x(pixels);
    __syncthreads();
    strip.write(out + left * job.channels, static_cast<int>(y.count) - top, pixels);
    __syncthreads();
    strip.carry(reach);
  }
}
