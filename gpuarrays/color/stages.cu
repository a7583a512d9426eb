// Takes each pixel through a list of stages, in registers. `stages.py` is the host's twin.
#include "../runtime/numbers.cuh"

constexpr int BATCH = 4;  // As _BATCH in pipeline.py.
constexpr int BRIGHTEST = 2;  // As _BRIGHTEST there.

enum Kind { AFFINE, CLIP, LOG, EXP, FROM_SRGB, TO_SRGB, TO_LAB, FROM_LAB, HSV, SPARE_GLASS };

struct Stage {
  Real kind, parameters[12];
};

struct Job {
  const In* in;  // (outer, 3, inner), contiguous.
  Out* out;      // (outer, count, inner), contiguous.
  i64 pixels, inner;
  i64 first, count;  // The channels to store.
  const Stage* stages;
  i64 stage_count;
  int* beyond;  // Set if a value lies beyond BRIGHTEST. May be null.
};

struct Pixel {
  Real a, b, c;

  __device__ Real dot(const Real* k) const { return k[0] * a + k[1] * b + k[2] * c + k[3]; }
};

// One thread's pixels. It has several, so that they share the cost of reading a stage.
struct Batch {
  Pixel pixels[BATCH];

  template <class Function>
  __device__ void each_pixel(Function f) {
#pragma unroll
    for (int j = 0; j < BATCH; ++j) pixels[j] = f(pixels[j]);
  }

  template <class Function>
  __device__ void each_value(Function f) {
    each_pixel([&](Pixel p) { return Pixel{f(p.a), f(p.b), f(p.c)}; });
  }
};

__device__ inline Pixel hsv(Pixel p) {
  if (p.a != p.a || p.b != p.b || p.c != p.c) return {};
  const Real value = max(p.a, max(p.b, p.c)), chroma = value - min(p.a, min(p.b, p.c));
  if (chroma == 0) return {0, 0, value};
  const Real sixths = p.c == value   ? 4 + (p.a - p.b) / chroma
                      : p.b == value ? 2 + (p.c - p.a) / chroma
                                     : (p.b - p.c) / chroma;
  return {sixths / 6 + (sixths < 0), chroma / value, value};
}

__device__ inline Pixel spare_glass(Pixel p, Pixel given, const Real* k) {
  const Real passed = min(given.a / k[0], min(given.b / k[1], given.c / k[2]));
  const Real kept = min(max((1 - passed - k[6]) / (k[7] - k[6]), Real(0)), Real(1));
  const Real rest = 1 - kept;
  return {kept * p.a + rest * k[3], kept * p.b + rest * k[4], kept * p.c + rest * k[5]};
}

// given(j) reads the batch's j-th pixel anew, which spares all other stages its registers.
template <class Given>
__device__ inline void apply(const Stage& stage, Batch& batch, Given given) {
  using R = Real;
  const R* k = stage.parameters;
  switch (static_cast<Kind>(static_cast<int>(stage.kind))) {
    case AFFINE:
      return batch.each_pixel([&](Pixel p) { return Pixel{p.dot(k), p.dot(k + 4), p.dot(k + 8)}; });
    case CLIP:
      return batch.each_value([&](R v) { return v < k[0] ? k[0] : v > k[1] ? k[1] : v; });
    case LOG:
      return batch.each_value([](R v) { return log(v); });
    case EXP:
      return batch.each_value([](R v) { return exp(v); });
    case FROM_SRGB:
      return batch.each_value([](R v) {
        return v > R(0.04045) ? pow((v + R(0.055)) / R(1.055), R(2.4)) : v / R(12.92);
      });
    case TO_SRGB:
      return batch.each_value([](R v) {
        return v > R(0.0031308) ? R(1.055) * pow(v, R(1 / 2.4)) - R(0.055) : v * R(12.92);
      });
    case TO_LAB:
      return batch.each_value(
          [](R v) { return v > R(0.008856) ? cbrt(v) : R(7.787) * v + R(16. / 116); });
    case FROM_LAB:
      return batch.each_value(
          [](R v) { return v > R(0.2068966) ? v * v * v : (v - R(16. / 116)) / R(7.787); });
    case HSV:
      return batch.each_pixel([](Pixel p) { return hsv(p); });
    case SPARE_GLASS:
#pragma unroll
      for (int j = 0; j < BATCH; ++j) batch.pixels[j] = spare_glass(batch.pixels[j], given(j), k);
  }
}

// Where a pixel's first channel lies, in an array of that many channels.
__device__ inline i64 offset_of(const Job& job, i64 pixel, i64 channels) {
  const i64 outer = job.inner == 1 ? pixel : pixel / job.inner;
  return pixel + outer * (channels - 1) * job.inner;
}

extern "C" __global__ void __launch_bounds__(THREADS) convert_colours(const Job job) {
  const i64 first = i64{blockIdx.x} * BATCH * THREADS + threadIdx.x;
  const auto given = [&](int j) {
    const In* in = job.in + offset_of(job, min(first + j * THREADS, job.pixels - 1), 3);
    return Pixel{Real(in[0]), Real(in[job.inner]), Real(in[2 * job.inner])};
  };
  Batch batch;
#pragma unroll
  for (int j = 0; j < BATCH; ++j) batch.pixels[j] = given(j);
  if (IS_FLOAT<In> && job.beyond) {
    batch.each_value([&](Real v) {
      if (v > BRIGHTEST || v < -BRIGHTEST) *job.beyond = 1;
      return v;
    });
  }
  for (int n = 0; n < job.stage_count; ++n) apply(job.stages[n], batch, given);
#pragma unroll
  for (int j = 0; j < BATCH; ++j) {
    if (first + j * THREADS >= job.pixels) return;
    Out* out = job.out + offset_of(job, first + j * THREADS, job.count);
    const Pixel p = batch.pixels[j];
    for (int n = 0; n < job.count; ++n) {
      const i64 channel = job.first + n;
      out[n * job.inner] = cast<Out>(channel == 0 ? p.a : channel == 1 ? p.b : p.c);
    }
  }
}
