// Reads a tile's bytes, and nothing outside them.
#pragma once
#include "job.cuh"

enum Marker : u32 {
  SOC = 0xFF4F,
  SIZ = 0xFF51,
  COD = 0xFF52,
  COC = 0xFF53,
  TLM = 0xFF55,
  PLT = 0xFF58,
  QCD = 0xFF5C,
  QCC = 0xFF5D,
  COM = 0xFF64,
  SOT = 0xFF90,
  SOP = 0xFF91,
  EPH = 0xFF92,
  SOD = 0xFF93,
  EOC = 0xFFD9,
};

constexpr int SOT_LENGTH = 10, SOP_LENGTH = 4;

// Past its end it gives zeros, and `left` is negative.
struct Reader {
  const u8* data;
  i64 at, end;

  __device__ i64 left() const { return end - at; }
  __device__ const u8* here() const { return data + min(at, end); }

  // A big-endian number.
  __device__ u32 peek(int bytes) const {
    u32 value = 0;
    for (int i = 0; i < bytes; ++i) value = value << 8 | (i < left() ? data[at + i] : 0);
    return value;
  }
  __device__ u32 take(int bytes) {
    const u32 value = peek(bytes);
    at += bytes;
    return value;
  }
  __device__ bool skip(Marker marker) {
    const bool found = peek(2) == marker;
    at += 2 * found;
    return found;
  }

  // Moves past `length` bytes, and returns a reader of those. A false length fails both.
  __device__ Reader cut(i64 length) {
    const i64 start = at;
    at = length < 0 || length > left() ? end + 1 : at + length;
    return left() < 0 ? *this : Reader{data, start, at};
  }
  __device__ Reader segment() { return cut(i64(take(2)) - 2); }
};

__device__ inline Reader reader_of(const Batch& batch, const Tile& tile) {
  return {batch.data + tile.offset, 0, tile.length};
}
