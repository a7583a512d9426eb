// The steps of the discrete cosine transform that are the same in both directions.
//
// The transform is that of Loeffler, Ligtenberg and Moschytz, with the scaling and rounding of
// libjpeg's default "islow" method, which decide the last bit of a pixel or a coefficient.
#pragma once

namespace dct {

constexpr int FRACTION_BITS = 13;  // Of the multipliers.
constexpr int GUARD_BITS = 2;      // Kept between the two passes.
constexpr int SCALE_BITS = 3;      // The two passes scale by 8.
constexpr int MID_GREY = 128;

__device__ constexpr int fixed(double x) { return int(x * (1 << FRACTION_BITS) + 0.5); }

struct Even {
  int outer, inner;
};

// To or from frequencies 2 and 6.
__device__ inline Even rotate_even(int x2, int x6) {
  const int both = (x2 + x6) * fixed(0.541196100);
  return {both + x2 * fixed(0.765366865), both - x6 * fixed(1.847759065)};
}

struct Odd {
  int x[4];
};

// To or from frequencies 1, 3, 5 and 7.
__device__ inline Odd rotate_odd(int x1, int x3, int x5, int x7) {
  const int all = (x1 + x3 + x5 + x7) * fixed(1.175875602);
  const int x15 = all - (x1 + x5) * fixed(0.390180644), x17 = (x1 + x7) * fixed(0.899976223);
  const int x37 = all - (x3 + x7) * fixed(1.961570560), x35 = (x3 + x5) * fixed(2.562915447);
  return {{x1 * fixed(1.501321110) + x15 - x17, x3 * fixed(3.072711026) + x37 - x35,
           x5 * fixed(2.053119869) + x15 - x35, x7 * fixed(0.298631336) + x37 - x17}};
}

}  // namespace dct
