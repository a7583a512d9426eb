// The steps that QCD and QCC give to the subbands (A.6.4 and E.1).
#pragma once
#include "reader.cuh"

enum QuantisationStyle { EXPONENTS_ONLY, DERIVED, EXPOUNDED };
constexpr int STYLE_BITS = 5, MANTISSA_BITS = 11;
constexpr int MAX_BANDS = 1 + 3 * MAX_LEVELS;

// How many subbands a segment provides for, or 0 if it makes no sense.
__device__ inline int bands_with_steps(Reader segment) {
  const u32 style = segment.take(1) % (1 << STYLE_BITS);
  const int bytes = segment.left();
  if (style == EXPONENTS_ONLY) return bytes;
  if (style == DERIVED) return bytes == 2 ? MAX_BANDS : 0;
  return style == EXPOUNDED && bytes % 2 == 0 ? bytes / 2 : 0;
}

struct Quantisation {
  int planes;
  float step;
};

// The step lacks the subband's gain, which the 9/7 wavelet supplies.
__device__ inline Quantisation quantisation_of(const Component& component, int precision,
                                               int resolution, int band) {
  const int style = *component.quantisation % (1 << STYLE_BITS);
  const int guard_bits = *component.quantisation >> STYLE_BITS;
  const int index = resolution && style != DERIVED ? 3 * resolution - 2 + band : 0;
  const u8* steps = component.quantisation + 1;
  const int word = style == EXPONENTS_ONLY ? steps[index] >> 3 << MANTISSA_BITS
                                           : steps[2 * index] << 8 | steps[2 * index + 1];
  int exponent = word >> MANTISSA_BITS;
  if (style == DERIVED && resolution) exponent = max(exponent - (resolution - 1), 0);
  const int mantissa = 1 << MANTISSA_BITS | word % (1 << MANTISSA_BITS);
  const float step = ldexpf(float(mantissa), precision - exponent - MANTISSA_BITS);
  return {guard_bits + exponent - 1, component.reversible ? 0 : step};
}
