// Resamples two neighbouring axes. A block makes a piece of a few rows of the result: it sums down
// the columns into shared memory, and then across them.
#include "../runtime/numbers.cuh"

constexpr int ROWS = 4, VALUES = 8;
constexpr int TILE = VALUES * THREADS;

// The pixels that make one result. All but the first and the last have the same weight.
struct Span {
  i64 first;
  int count;
  Real head, middle, tail;

  __device__ Real weight(int tap) const { return !tap ? head : tap < count - 1 ? middle : tail; }
};

struct Axis {
  const i64* pixels;    // (2, results), or null if the axis stays as it is.
  const Real* weights;  // (3, results)
  i64 length, results;

  __device__ Span span(i64 n) const {
    if (!pixels) return {n, 1, 1, 1, 1};
    const Real* own = weights + n;
    return {pixels[n], int(pixels[results + n]), *own, own[results], own[2 * results]};
  }
};

struct ResampleJob {
  const In* in;  // (planes, height, width, samples), as is `out`. Both are contiguous.
  Axis down, across;
  i64 samples;
  i64 columns;        // Of the result, for each block. What lies under them fits a tile.
  i64 pieces, bands;  // Blocks across a plane, and down it.
  Out* out;
};

// The host rounds each product, so none is fused with its sum here.
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }

extern "C" __global__ void __launch_bounds__(THREADS) resample(const ResampleJob job) {
  __shared__ Real tile[ROWS][TILE];
  const Axis &down = job.down, &across = job.across;
  const u32 band = blockIdx.x / u32(job.pieces), plane = band / u32(job.bands);
  const i64 top = (band - plane * job.bands) * ROWS;
  const i64 left = (blockIdx.x - band * job.pieces) * job.columns;
  const int rows = min(i64{ROWS}, down.results - top), samples = job.samples;
  const int columns = min(job.columns, across.results - left);
  const i64 start = across.span(left).first, pitch = across.length * samples;
  const Span last = across.span(left + columns - 1);
  const int room = (last.first + last.count - start) * samples - threadIdx.x;
  const In* corner = job.in + plane * down.length * pitch + start * samples + threadIdx.x;

  // The rows advance together, so that many loads are under way. One that has ended adds zeros.
  Span spans[ROWS];
  int taps = 0;
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    spans[row] = down.span(top + min(row, rows - 1));
    taps = max(taps, spans[row].count);
  }
  Real parts[ROWS][VALUES] = {};
#pragma unroll 1
  for (int tap = 0; tap < taps; ++tap) {
    In values[ROWS][VALUES];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const In* in = corner + (spans[row].first + tap) * pitch;
      const int wanted = tap < spans[row].count ? room : 0;
#pragma unroll
      for (int n = 0; n < VALUES; ++n) {
        values[row][n] = n * THREADS < wanted ? __ldg(in + n * THREADS) : 0;
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
      for (int n = 0; n < VALUES; ++n) {
        parts[row][n] += times(Real(values[row][n]), spans[row].weight(tap));
      }
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
#pragma unroll
    for (int n = 0; n < VALUES; ++n) tile[row][n * THREADS + threadIdx.x] = parts[row][n];
  }
  __syncthreads();

  const i64 out_pitch = across.results * samples;
  Out* out = job.out + (plane * down.results + top) * out_pitch + left * samples;
  for (u32 at = threadIdx.x; at < columns * samples; at += THREADS) {
    const u32 column = at / samples;
    const Span span = across.span(left + column);
    int from = at + (int(span.first - start) - column) * samples;
    Real sums[ROWS] = {};
#pragma unroll 1
    for (int tap = 0; tap < span.count; ++tap, from += samples) {
#pragma unroll
      for (int row = 0; row < ROWS; ++row) sums[row] += times(tile[row][from], span.weight(tap));
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (row < rows) out[row * out_pitch + at] = cast<Out>(sums[row]);
    }
  }
}
