// Conversions for kernels that are compiled for any of NumPy's real types.
#pragma once
#include "kernel.cuh"

template <class T> constexpr bool IS_FLOAT = T(0.5) > T(0);
template <class T> constexpr bool IS_SIGNED = T(-1) < T(1);

template <int BYTES> struct Unsigned { using type = u32; };
template <> struct Unsigned<8> { using type = u64; };

// An unsigned integer with as many bits in use as T has.
template <class T> using Key = typename Unsigned<sizeof(T)>::type;
template <class T> constexpr Key<T> TOP_BIT = Key<T>{1} << (8 * sizeof(T) - 1);
template <class T> constexpr Key<T> LAST_KEY = TOP_BIT<T> | (TOP_BIT<T> - 1);

// Keys sort as their values do, and NaN comes last. `stats/keys.py` does the same on the host.
template <class T>
__device__ inline Key<T> key_of(T value) {
  if constexpr (IS_FLOAT<T>) {
    Key<T> bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? LAST_KEY<T> : bits & TOP_BIT<T> ? ~bits : bits | TOP_BIT<T>;
  } else {
    return (static_cast<Key<T>>(value) & LAST_KEY<T>) ^ (IS_SIGNED<T> ? TOP_BIT<T> : 0);
  }
}

template <class T>
__device__ inline T value_of(Key<T> key) {
  if constexpr (IS_FLOAT<T>) {
    const Key<T> bits = key & TOP_BIT<T> ? key ^ TOP_BIT<T> : ~key;
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  } else {
    return static_cast<T>(key ^ (IS_SIGNED<T> ? TOP_BIT<T> : 0));
  }
}

// As `cast` in arrays.py: an integer is rounded half to even and held to its range; NaN is 0.
template <class T, class Float>
__device__ inline T cast(Float value) {
  if constexpr (!IS_FLOAT<T>) {
    const T lowest = value_of<T>(0), highest = value_of<T>(LAST_KEY<T>);
    value = rint(value);
    if (value != value) return 0;
    if (value <= lowest) return lowest;
    if (value >= highest) return highest;
  }
  return static_cast<T>(value);
}
