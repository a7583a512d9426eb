// Stage 5: one level of the inverse wavelet transform (Annex F), 5/3 or 9/7. A thread block takes a
// patch at a time, along its rows and then its columns, and each thread lifts a run in registers.
//
// The 9/7 wavelet has OpenJPEG's constants and order of operations, with no fused multiply-add, so
// that both round alike.
#include "job.cuh"

constexpr int RUN = 16, HALO = 4;
constexpr int PATCH_WIDTH = 64, PATCH_HEIGHT = 32;
constexpr int WIDE = PATCH_WIDTH + 2 * HALO, TALL = PATCH_HEIGHT + 2 * HALO;

// Low-pass and high-pass values in turn, as bits.
struct Line {
  u32 at[RUN + 2 * HALO];

  // Updates every other value from its neighbours, but for a margin at each end.
  template <int MARGIN, class Step>
  __device__ void lift(Step step) {
#pragma unroll
    for (int i = MARGIN + 1; i < RUN + 2 * HALO - MARGIN; i += 2)
      at[i] = step(at[i - 1], at[i], at[i + 1]);
  }

  template <int MARGIN>
  __device__ void lift_by(float weight) {
    lift<MARGIN>([=](u32 before, u32 own, u32 after) {
      const float sum = __uint_as_float(before) + __uint_as_float(after);
      return __float_as_uint(__uint_as_float(own) + __fmul_rn(sum, weight));
    });
  }

  __device__ void synthesise(bool reversible) {
    if (reversible) {
      lift<3>([](int before, int own, int after) { return own - ((before + after + 2) >> 2); });
      lift<4>([](int before, int own, int after) { return own + ((before + after) >> 1); });
      return;
    }
    // The second is 2 / K, but to OpenJPEG's 13 bits. That shows in 16-bit pixels.
    constexpr float LOW_GAIN = 1.230174105f, HIGH_GAIN = 1.625732422f;
#pragma unroll
    for (int i = 1; i < RUN + 2 * HALO; ++i)
      at[i] = __float_as_uint(__fmul_rn(__uint_as_float(at[i]), i % 2 ? HIGH_GAIN : LOW_GAIN));
    lift_by<1>(-0.443506852f);
    lift_by<2>(-0.882911075f);
    lift_by<3>(0.052980118f);
    lift_by<4>(1.586134342f);
  }
};

// A line of one value stays as it is.
__device__ inline Line synthesised(const u32* from, int stride, int length, bool reversible) {
  Line line;
#pragma unroll
  for (int i = 0; i < RUN + 2 * HALO; ++i) line.at[i] = from[i * stride];
  if (length > 1) line.synthesise(reversible);
  return line;
}

// The symmetric extension of F.3.7.
__device__ inline int mirrored(int i, int length) {
  if (i >= 0 && i < length) return i;
  const int period = max(2 * length - 2, 1);
  i = abs(i) % period;
  return min(i, period - i);
}

// From a place among interleaved values (F.3.3) to its place with the low-pass ones first.
__device__ inline int deinterleaved(int i, int length) {
  i = mirrored(i, length);
  return (i + (i & 1) * length) >> 1;
}

struct Level {
  const u32 *lower, *subbands;
  u32* out;
  int pitch;
  Pair size;
  bool reversible;
};

// Odd pitches keep the threads of a warp on different banks.
__shared__ u32 interleaved[TALL][WIDE + 1], halfway[TALL][PATCH_WIDTH + 1];

// A thread's places are all odd or all even on each axis, so they lie in one subband. The loads of
// a column come first, so that they are all in flight together.
__device__ inline void interleave(const Level& level, int left, int top) {
  constexpr int SHARE = TALL / WARPS;
  static_assert(SHARE * WARPS == TALL && (WARPS | HALO | PATCH_WIDTH | PATCH_HEIGHT) % 2 == 0);
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const u32* band = (warp | lane) % 2 ? level.subbands : level.lower;
  int rows[SHARE];
#pragma unroll
  for (int i = 0; i < SHARE; ++i)
    rows[i] = deinterleaved(top - HALO + warp + i * WARPS, level.size.y) * level.pitch;
  for (int x = lane; x < WIDE; x += WARP) {
    const u32* column = band + deinterleaved(left - HALO + x, level.size.x);
    u32 values[SHARE];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) values[i] = column[rows[i]];
#pragma unroll
    for (int i = 0; i < SHARE; ++i) interleaved[warp + i * WARPS][x] = values[i];
  }
}

__device__ inline void synthesise_patch(const Level& level, int left, int top) {
  const int width = min(PATCH_WIDTH, level.size.x - left);
  const int height = min(PATCH_HEIGHT, level.size.y - top);
  interleave(level, left, top);
  __syncthreads();

  for (int i = threadIdx.x; i < TALL * PATCH_WIDTH / RUN; i += THREADS) {
    const int x = i / TALL * RUN, y = i % TALL;
    if (x >= width) break;
    const Line line = synthesised(&interleaved[y][x], 1, level.size.x, level.reversible);
#pragma unroll
    for (int j = 0; j < RUN; ++j) halfway[y][x + j] = line.at[HALO + j];
  }
  __syncthreads();

  static_assert(PATCH_WIDTH * PATCH_HEIGHT == THREADS * RUN);
  const int x = threadIdx.x % PATCH_WIDTH, y = threadIdx.x / PATCH_WIDTH * RUN;
  if (x >= width || y >= height) return;
  const u32* column = &halfway[0][0] + y * (PATCH_WIDTH + 1) + x;
  const Line line = synthesised(column, PATCH_WIDTH + 1, level.size.y, level.reversible);
  u32* out = level.out + (top + y) * level.pitch + left + x;
#pragma unroll
  for (int j = 0; j < RUN; ++j)
    if (y + j < height) out[j * level.pitch] = line.at[HALO + j];
}

// With fewer thread blocks on a multiprocessor, it waits for its loads.
extern "C" __global__ void __launch_bounds__(THREADS, 8) synthesise_level(const Job job) {
  if (job.status[job.tile_number()] != DECODED) return;
  const Codestream& stream = job.codestreams[job.tile_number()];
  const int c = blockIdx.y % stream.components, halvings = job.halvings;
  const Component& component = stream.component[c];
  if (halvings >= component.levels) return;
  const Level level = {job.resolution(stream, c, halvings + 1), job.subbands(c),
                       job.resolution(stream, c, halvings),     job.pitch(),
                       component.size_after(halvings),          component.reversible};
  const int across = (level.size.x + PATCH_WIDTH - 1) / PATCH_WIDTH;
  const int patches = across * ((level.size.y + PATCH_HEIGHT - 1) / PATCH_HEIGHT);
  for (int i = blockIdx.y / stream.components; i < patches; i += gridDim.y / stream.components)
    synthesise_patch(level, i % across * PATCH_WIDTH, i / across * PATCH_HEIGHT);
}
