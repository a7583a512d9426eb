// Between 8-bit Y, Cb and Cr and red, green and blue, in libjpeg's fixed point.
#pragma once

constexpr int FRACTION_BITS = 16;
constexpr int NO_COLOUR = 128;

__device__ constexpr int fixed(double x) { return int(x * (1 << FRACTION_BITS) + 0.5); }
__device__ inline int rounded(int x) { return (x + fixed(0.5)) >> FRACTION_BITS; }

// The results are yet to be held to 0 to 255.
__device__ inline void ycbcr_to_rgb(int luma, int cb, int cr, int* rgb) {
  cb -= NO_COLOUR, cr -= NO_COLOUR;
  rgb[0] = luma + rounded(fixed(1.40200) * cr);
  rgb[1] = luma + rounded(-fixed(0.34414) * cb - fixed(0.71414) * cr);
  rgb[2] = luma + rounded(fixed(1.77200) * cb);
}

__device__ inline void rgb_to_ycbcr(int red, int green, int blue, int* ycbcr) {
  constexpr int CENTRE = fixed(NO_COLOUR) - 1;  // Or pure red and pure blue would round to 256.
  ycbcr[0] = rounded(fixed(0.29900) * red + fixed(0.58700) * green + fixed(0.11400) * blue);
  ycbcr[1] = rounded(CENTRE - fixed(0.16874) * red - fixed(0.33126) * green + fixed(0.5) * blue);
  ycbcr[2] = rounded(CENTRE + fixed(0.5) * red - fixed(0.41869) * green - fixed(0.08131) * blue);
}
