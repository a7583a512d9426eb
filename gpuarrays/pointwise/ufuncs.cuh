// NumPy's ufuncs, on operands that have one type. `terms.py` lists them. A boolean is a u8.
#pragma once
#include "../runtime/numbers.cuh"

namespace np {

// Integers wrap round, which in C++ only the unsigned ones do.
template <class T, bool = IS_FLOAT<T>> struct Arithmetic { using type = Key<T>; };
template <class T> struct Arithmetic<T, true> { using type = T; };
template <class T> using Wrapping = typename Arithmetic<T>::type;

#define UNARY(name, result) \
  template <class T> __device__ inline T name(T a) { return result; }
#define BINARY(name, result) \
  template <class T> __device__ inline T name(T a, T b) { return result; }
#define MATH(name) UNARY(name, ::name(a))

BINARY(add, Wrapping<T>(a) + Wrapping<T>(b))
BINARY(subtract, Wrapping<T>(a) - Wrapping<T>(b))
BINARY(multiply, Wrapping<T>(a) * Wrapping<T>(b))
// A product is rounded before it is added to, so that fusing the steps changes no value.
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double multiply(double a, double b) { return __dmul_rn(a, b); }
BINARY(divide, a / b)
BINARY(power, ::pow(a, b))
BINARY(arctan2, ::atan2(a, b))
BINARY(hypot, ::hypot(a, b))
UNARY(negative, -Wrapping<T>(a))
UNARY(absolute, a > T(0) ? a : subtract(T(0), a))
UNARY(square, multiply(a, a))
MATH(sqrt) MATH(cbrt) MATH(exp) MATH(exp2) MATH(expm1) MATH(log) MATH(log2) MATH(log10) MATH(log1p)
MATH(sin) MATH(cos) MATH(tan) MATH(tanh) MATH(floor) MATH(ceil) MATH(rint) MATH(trunc)

BINARY(minimum, a < b || a != a ? a : b)
BINARY(maximum, a > b || a != a ? a : b)
BINARY(fmin, a < b || b != b ? a : b)
BINARY(fmax, a > b || b != b ? a : b)

BINARY(less, a < b)
BINARY(less_equal, a <= b)
BINARY(greater, a > b)
BINARY(greater_equal, a >= b)
BINARY(equal, a == b)
BINARY(not_equal, a != b)
UNARY(isnan, a != a)
UNARY(isfinite, a - a == 0)

BINARY(bitwise_and, a & b)
BINARY(bitwise_or, a | b)
BINARY(bitwise_xor, a ^ b)
UNARY(invert, ~a)
UNARY(logical_not, !a)

template <class T>
__device__ inline T where(u8 condition, T a, T b) { return condition ? a : b; }

// A float becomes a narrow integer by way of a word, as it does in CuPy.
template <class T, class From>
__device__ inline T astype(From value) {
  if constexpr (IS_FLOAT<From> && sizeof(T) < 4)
    return IS_SIGNED<T> ? T(int(value)) : T(u32(value));
  else
    return T(value);
}

template <class T, class From>
__device__ inline T rounded(From value) { return cast<T>(value); }

}  // namespace np

template <class T>
__device__ inline T from_bits(u64 bits) {
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}
