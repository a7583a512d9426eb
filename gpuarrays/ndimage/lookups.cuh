// For kernels whose result i depends on value i of several flat arrays. These are one array from
// several starts, so they are not aligned. `padded.py` leaves room to read past their ends.
#pragma once
#include "../runtime/numbers.cuh"

constexpr int MOST_LOOKUPS = 64;  // As in padded.py.

// Values of 16 bits are compared two to a word. So are bytes, each as the upper byte of a half: the
// byte below it can only break ties. It takes a second word, moved up by 8 bits, to do all four.
template <bool LARGEST, bool SIGNED>
__device__ inline u32 best_halves(u32 a, u32 b) {
  if constexpr (SIGNED) return LARGEST ? __vmaxs2(a, b) : __vmins2(a, b);
  else return LARGEST ? __vmaxu2(a, b) : __vminu2(a, b);
}

// The half that never wins, twice.
template <bool LARGEST, bool SIGNED>
constexpr u32 LOSING_HALVES = (LARGEST ? 0 : ~0u) ^ (SIGNED ? 0x80008000 : 0);

__device__ inline u32 join_bytes(u32 upper, u32 moved_up) {
  return (upper & 0xFF00FF00) | (moved_up >> 8 & 0x00FF00FF);
}

// The aligned T that holds the byte at an address.
template <class T>
__device__ inline const T* aligned(u64 address) {
  return reinterpret_cast<const T*>(address & ~u64{sizeof(T) - 1});
}
