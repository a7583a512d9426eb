// Moves bytes four at a time.
#pragma once
#include "../runtime/kernel.cuh"

// Four values as the bytes of a word, each held to 0 to 255.
__device__ inline u32 pack_clamped(int first, int second, int third, int fourth) {
#if __CUDA_ARCH__ >= 750
  u32 word;
  asm("{ .reg .b32 high;"
      "  cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
      "  cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
      : "=r"(word)
      : "r"(first), "r"(second), "r"(third), "r"(fourth));
  return word;
#else
  const auto clamped = [](int x) { return u32(min(max(x, 0), 255)); };
  return clamped(first) | clamped(second) << 8 | clamped(third) << 16 | clamped(fourth) << 24;
#endif
}

// A warp copies `count` bytes, however either end is aligned, and touches no others.
template <class Index>
__device__ inline void copy_bytes(u8* to, const u8* from, Index count) {
  const Index lane = threadIdx.x % WARP;
  // A word of `to` is cut from two words of `from`. Some bytes at each end go singly, so that
  // both of those lie inside.
  const Index head = min(count, Index(4 + -reinterpret_cast<u64>(to) % 4));
  const Index words = max(Index(0), count - head - 4) / 4, tail = head + 4 * words;
  const int offset = reinterpret_cast<u64>(from + head) % 4;
  for (Index word = lane; word < words; word += WARP) {
    const u32* pair = reinterpret_cast<const u32*>(from + head - offset) + word;
    reinterpret_cast<u32*>(to + head)[word] = __funnelshift_r(pair[0], pair[1], 8 * offset);
  }
  if (const Index i = lane < head ? lane : tail + lane - head; i < count) to[i] = from[i];
}
