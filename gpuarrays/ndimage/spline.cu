// Interpolates a window of an array, as `spline.py` does on the host, to the last bit.
// A thread block computes a tile of the result's last two axes, whose input stays in the cache
// however the tile is turned.
#include "../graph/boundary.cuh"
#include "../runtime/numbers.cuh"

#ifndef RANK
#define RANK 2  // The input's axes that are interpolated.
#define DIMS 2  // The result's axes that they become.
#define ORDER 3
#define SAMPLES 0  // The values at each position, or 0 if only the job knows.
#define LISTED 0   // Whether the positions are in an array, and not on a lattice.
#endif

// A warp takes two short rows, which cross fewer of the input's rows than one long one.
constexpr int COLUMNS = 16, ROWS = 64, STEP = THREADS / COLUMNS, TAPS = ORDER + 1;
constexpr double FARTHEST = 4503599627370496.0;
constexpr bool HOLDS_INPUT =
    !IS_FLOAT<In> && !IS_FLOAT<Out> && sizeof(In) <= sizeof(Out) && IS_SIGNED<In> == IS_SIGNED<Out>;

enum class Beyond : i64 { CONSTANT, GRID_CONSTANT, NEAREST, MIRROR, REFLECT, WRAP, GRID_WRAP };

struct Axis {
  i64 length;
  i64 start, cut, gap, size;  // The window, which lacks `gap` pixels from `cut` on.
  i64 stride, period;
  double low, high;  // Positions between these are `within`.
};

struct InterpolateJob {
  const In* in;          // (planes, window, samples)
  Out* out;              // (planes, box, samples)
  const double* listed;  // (RANK, box)
  i64 plane_size, samples;
  Beyond mode;
  Mode tap_mode;
  Axis axes[RANK];
  i64 start[DIMS], shape[DIMS];  // The box.
  double before[DIMS], offset[RANK], matrix[RANK][DIMS], pad, cval;
};

struct Taps {
  i64 offsets[TAPS];  // Negative for `cval`.
  double weights[TAPS];
};

// Brings a position that is outside to within a pixel of the axis. False if it gives `cval`.
__device__ inline bool fold(double& at, const Axis& axis, Beyond mode) {
  const double length = axis.length, last = length - 1, period = axis.period;
  if (mode == Beyond::CONSTANT) return false;
  if (mode == Beyond::GRID_CONSTANT) return at >= -2 && at <= last + 2;
  if (mode == Beyond::NEAREST && at == at) {
    at = fmin(fmax(at, -FARTHEST), FARTHEST);
    return true;
  }
  if (!(fabs(at) <= FARTHEST)) return false;
  const double rest = period ? at - period * trunc(at / period) : 0;
  if (mode == Beyond::MIRROR) {
    at = at < 0 ? (rest <= -last ? rest + period : -rest) : rest >= length ? period - rest : rest;
  } else if (mode == Beyond::REFLECT && period) {
    at = at < 0 ? (rest < -length ? rest + period : -rest - 1)
                : (rest >= length ? period - rest - 1 : rest);
  } else {
    at = at < 0 ? rest + period : rest;
  }
  return true;
}

__device__ inline double cubic(double distance) {
  return (__dmul_rn(distance * distance * (distance - 2), 3) + 4) / 6;
}

// Sets the weights, and returns the first pixel.
__device__ inline i64 weigh(double at, double (&weights)[TAPS]) {
  const double whole = floor(ORDER ? at : at + 0.5), after = at - whole, before = 1 - after;
  if constexpr (ORDER == 3) {
    weights[0] = before * before * before / 6;
    weights[1] = cubic(after);
    weights[2] = cubic(before);
  } else {
    weights[0] = before;
  }
  weights[ORDER] = 1;
  for (int n = 0; n < ORDER; ++n) weights[ORDER] -= weights[n];
  return static_cast<i64>(whole) - ORDER / 2;
}

constexpr __device__ int power(int base, int n) { return n ? base * power(base, n - 1) : 1; }

// A mean of integers needs no clipping, and adding 1.5 * 2**52 leaves it rounded in the low bits.
template <bool EDGE>
__device__ inline Out rounded(double sum) {
  if constexpr (!EDGE && ORDER == 1 && HOLDS_INPUT && sizeof(In) <= 4 && sizeof(Out) <= 4) {
    sum += 1.5 * FARTHEST;
    Out low;
    memcpy(&low, &sum, sizeof low);
    return low;
  } else {
    return cast<Out>(sum);
  }
}

// Adds up the taps. At an EDGE, some may stand for `cval`.
template <bool EDGE>
__device__ inline void store(const InterpolateJob& job, const In* in, const Taps (&taps)[RANK],
                             Out* out) {
  constexpr int COUNT = power(TAPS, RANK),
                UNROLLED = COUNT <= 4 || (!EDGE && COUNT <= 64) ? COUNT : 1;
  constexpr int TOGETHER = SAMPLES ? SAMPLES : 1;
  for (i64 first = 0; first < (SAMPLES ? SAMPLES : job.samples); first += TOGETHER) {
    double sums[TOGETHER];
#pragma unroll UNROLLED
    for (int tap = 0; tap < COUNT; ++tap) {
      const In* pixel = in + first;
      double weights[RANK];
      bool is_beyond = false;
#pragma unroll
      for (int axis = RANK - 1, rest = tap; axis >= 0; --axis, rest /= TAPS) {
        const i64 offset = taps[axis].offsets[rest % TAPS];
        is_beyond |= EDGE && offset < 0;
        pixel += is_beyond ? 0 : offset;
        weights[axis] = taps[axis].weights[rest % TAPS];
      }
#pragma unroll
      for (int n = 0; n < TOGETHER; ++n) {
        if constexpr (ORDER == 0 && HOLDS_INPUT) {  // A double cannot hold every 64-bit label.
          out[first + n] = is_beyond ? cast<Out>(job.cval) : __ldg(pixel + n);
        } else {
          double term = is_beyond ? job.cval : __ldg(pixel + n);
          for (int axis = 0; axis < RANK; ++axis) term = __dmul_rn(term, weights[axis]);
          sums[n] = tap ? sums[n] + term : term;
        }
      }
    }
    if constexpr (ORDER || !HOLDS_INPUT) {
      for (int n = 0; n < TOGETHER; ++n) out[first + n] = rounded<EDGE>(sums[n]);
    }
  }
}

// For a position whose taps all lie side by side in the window.
__device__ inline void within(const InterpolateJob& job, const In* in, double (&at)[RANK],
                              Out* out) {
  Taps taps[RANK];
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    const i64 stride = a == RANK - 1 && SAMPLES ? SAMPLES : job.axes[a].stride;
    in += (weigh(at[a], taps[a].weights) - job.axes[a].start) * stride;
    for (int n = 0; n < TAPS; ++n) taps[a].offsets[n] = n * stride;
  }
  store<false>(job, in, taps, out);
}

__device__ inline void anywhere(const InterpolateJob& job, const In* in, double (&at)[RANK],
                                Out* out) {
  Taps taps[RANK];
#pragma unroll
  for (int a = 0; a < RANK; ++a) {
    const Axis& axis = job.axes[a];
    if (!(at[a] >= 0 && at[a] <= axis.length - 1) && !fold(at[a], axis, job.mode)) {
#pragma unroll 1
      for (i64 n = 0; n < job.samples; ++n) out[n] = cast<Out>(job.cval);
      return;
    }
    Walk walk(axis.length, job.tap_mode, weigh(at[a], taps[a].weights));
#pragma unroll
    for (int n = 0; n < TAPS; ++n, walk.advance()) {
      const i64 place = walk.source() - axis.start - (walk.source() >= axis.cut ? axis.gap : 0);
      const bool is_beyond = job.tap_mode == CONSTANT && walk.outside();
      taps[a].offsets[n] = is_beyond ? -1 : min(max(place, 0LL), axis.size - 1) * axis.stride;
    }
  }
  store<true>(job, in, taps, out);
}

extern "C" __global__ void __launch_bounds__(THREADS) interpolate(const InterpolateJob job) {
  const i64 rows = job.shape[DIMS - 2], columns = job.shape[DIMS - 1];
  const u32 across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
  const i64 column = i64{blockIdx.x % across} * COLUMNS + threadIdx.x % COLUMNS;
  const i64 top = i64{blockIdx.x / across % down} * ROWS + threadIdx.x / COLUMNS;
  const u32 sheet = blockIdx.x / across / down;
  if (column >= columns) return;

  double index[DIMS];
  u32 plane = sheet;
  for (int d = DIMS - 3; d >= 0; --d) {
    index[d] = job.start[d] + plane % static_cast<u32>(job.shape[d]);
    plane /= static_cast<u32>(job.shape[d]);
  }
  index[DIMS - 2] = job.start[DIMS - 2] + top;
  index[DIMS - 1] = job.start[DIMS - 1] + column;
  const In* in = job.in + plane * job.plane_size;
  i64 point = (sheet * rows + top) * columns + column;
#pragma unroll 1
  for (int left = min(rows - top, i64{ROWS}); left > 0; left -= STEP) {
    double at[RANK];
    bool is_within = true;
#pragma unroll
    for (int a = 0; a < RANK; ++a) {
      if constexpr (LISTED) {
        at[a] = job.listed[point + (i64{a} - sheet) * rows * columns];
      } else {
        at[a] = job.offset[a];
        for (int d = 0; d < DIMS; ++d)
          at[a] += __dmul_rn(index[d] + job.before[d], job.matrix[a][d]);
      }
      if constexpr (ORDER == 3) at[a] += job.pad;
      is_within &= (at[a] >= job.axes[a].low) & (at[a] < job.axes[a].high);
    }
    Out* out = job.out + point * (SAMPLES ? SAMPLES : job.samples);
    is_within ? within(job, in, at, out) : anywhere(job, in, at, out);
    index[DIMS - 2] += STEP;
    point += STEP * columns;
  }
}
