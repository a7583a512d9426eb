// Stage 6: undoes the colour transform and the level shift (Annex G), converts Y, Cb and Cr, and
// writes the pixels that the output has room for. One warp for each row.
//
// It rounds as OpenJPEG does in imagecodecs' x86-64 wheel, with no fused multiply-add.
#include "../ycbcr.cuh"
#include "job.cuh"

// G.2.2 and G.3.2, on the bits of three ints or floats.
__device__ inline void untransform(bool reversible, u32 (&values)[MAX_COMPONENTS]) {
  if (reversible) {
    const int cb = values[1], cr = values[2], green = int(values[0]) - ((cb + cr) >> 2);
    values[0] = green + cr, values[1] = green, values[2] = green + cb;
    return;
  }
  const float y = __uint_as_float(values[0]);
  const float cb = __uint_as_float(values[1]), cr = __uint_as_float(values[2]);
  values[0] = __float_as_uint(y + __fmul_rn(cr, 1.402f));
  values[1] = __float_as_uint(y - (__fmul_rn(cb, 0.34413f) + __fmul_rn(cr, 0.71414f)));
  values[2] = __float_as_uint(y + __fmul_rn(cb, 1.772f));
}

__device__ inline int sample_of(const Codestream& stream, bool reversible, u32 value) {
  const int half = 1 << (stream.precision - 1);
  const int whole = reversible ? int(value) : __float2int_rn(__uint_as_float(value));
  return max(-half, min(whole, half - 1)) + (stream.is_signed ? 0 : half);
}

__device__ inline void convert(const Codestream& stream, int (&pixel)[MAX_COMPONENTS]) {
  const int half = stream.conversion == AS_JPEG ? NO_COLOUR : 1 << (stream.precision - 1);
  if (stream.conversion == AS_JPEG) {
    ycbcr_to_rgb(pixel[0], pixel[1], pixel[2], pixel);
  } else {
    const int y = pixel[0], cb = pixel[1] - half, cr = pixel[2] - half;
    pixel[0] = y + int(1.402 * cr);
    pixel[1] = y - int(__dmul_rn(0.344, cb) + __dmul_rn(0.714, cr));
    pixel[2] = y + int(1.772 * cb);
  }
#pragma unroll
  for (int& value : pixel) value = max(0, min(value, 2 * half - 1));
}

template <int COMPONENTS, class Sample>
__device__ inline void write_tile(const Job& job) {
  const Codestream stream = job.codestreams[job.tile_number()];
  const Tile tile = job.batch.tiles[job.tile_number()];
  const Window window = window_of(job.batch, tile);
  for_each_row(window, [&](int y) {
    Sample* row = reinterpret_cast<Sample*>(output_row(job.batch, tile, window, y));
    for (int x = window.x0 + threadIdx.x % WARP; x < window.x1; x += WARP) {
      u32 values[MAX_COMPONENTS];
      int pixel[MAX_COMPONENTS];
#pragma unroll
      for (int c = 0; c < COMPONENTS; ++c) {
        const Pair halved = stream.component[c].halved;
        values[c] = job.resolution(stream, c, 0)[(y >> halved.y) * job.pitch() + (x >> halved.x)];
      }
      if (COMPONENTS > 1 && stream.transformed) untransform(stream.component[0].reversible, values);
#pragma unroll
      for (int c = 0; c < COMPONENTS; ++c)
        pixel[c] = sample_of(stream, stream.component[c].reversible, values[c]);
      if (COMPONENTS > 1 && stream.conversion != UNCONVERTED) convert(stream, pixel);
#pragma unroll
      for (int c = 0; c < COMPONENTS; ++c) row[(x - window.x0) * COMPONENTS + c] = pixel[c];
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) write_pixels(const Job job) {
  if (job.status[job.tile_number()] != DECODED) return;
  const bool bytes = job.batch.pixel_bytes == job.samples;
  if (job.samples == 1)
    bytes ? write_tile<1, u8>(job) : write_tile<1, u16>(job);
  else
    bytes ? write_tile<3, u8>(job) : write_tile<3, u16>(job);
}
