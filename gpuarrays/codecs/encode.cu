// The steps on either side of a compressor. gridDim.y thread blocks share each chunk or part.
#include "bytes.cuh"

struct Axis {
  i64 length, chunk;
  i64 step;  // In elements.
  i64 is_differenced;
};

struct CutJob {
  const In* data;
  const Axis* axes;  // From the last to the first.
  i64 rank;
  u8* out;
  i64 stride;  // From one chunk to the next in `out`, in bytes.
};

// Copies each chunk to a row of its own, in C order, with zeros beyond the array's edges.
extern "C" __global__ void __launch_bounds__(THREADS) cut_chunks(const CutJob job) {
  constexpr u32 EACH = sizeof(In) < 4 ? 4 / sizeof(In) : 1;
  struct alignas(EACH * sizeof(In)) Word {
    In values[EACH];
  };
  // The axes along which the chunk is more than one deep, and how much of each is in the array.
  __shared__ struct {
    u32 chunk, inside;
    i64 step;
  } spans[32];
  __shared__ const In* corner;
  __shared__ int rank, differenced;
  if (threadIdx.x == 0) {
    corner = job.data, rank = 0, differenced = -1, spans[0] = {1, 1, 0};
    for (i64 n = 0, rest = blockIdx.x; n < job.rank; ++n) {
      const Axis axis = job.axes[n];
      const i64 count = (axis.length + axis.chunk - 1) / axis.chunk;
      const i64 first = rest % count * axis.chunk;
      corner += first * axis.step, rest /= count;
      if (axis.chunk == 1) continue;
      if (axis.is_differenced) differenced = rank;
      spans[rank++] = {u32(axis.chunk), u32(min(axis.chunk, axis.length - first)), axis.step};
    }
  }
  __syncthreads();

  Word* words = reinterpret_cast<Word*>(job.out + blockIdx.x * job.stride);
  const u32 count = job.stride / sizeof(Word);
  for (u32 word = blockIdx.y * THREADS + threadIdx.x; word < count; word += gridDim.y * THREADS) {
    u32 row = word * EACH / spans[0].chunk, x = word * EACH % spans[0].chunk;
    u32 along = 0;  // The place on the differenced axis, unless that is the last.
    i64 offset = 0;
    bool inside = true;  // On all but the last and the differenced axes.
    Word out;
#pragma unroll
    for (u32 k = 0; k < EACH; ++k, ++x) {
      if (x == spans[0].chunk) x = 0, ++row;
      if (k == 0 || x == 0) {
        offset = 0, inside = true;
#pragma unroll 1
        for (u32 n = 1, rest = row; int(n) < rank; rest /= spans[n++].chunk) {
          const u32 at = rest % spans[n].chunk;
          offset += at * spans[n].step;
          if (int(n) == differenced) along = at;
          else inside &= at < spans[n].inside;
        }
      }
      const i64 at = offset + x * spans[0].step;
      const auto span = spans[max(differenced, 0)];
      const u32 place = differenced > 0 ? along : x;
      const bool exists = inside && (differenced <= 0 || x < spans[0].inside);
      out.values[k] = exists && place < span.inside ? corner[at] : 0;
      if (differenced >= 0 && exists && place - 1 < span.inside)
        out.values[k] -= corner[at - span.step];
    }
    words[word] = out;
  }
}

struct Part {
  const u8* from;
  i64 length, to;
};

struct PackJob {
  const Part* parts;
  i64 count;
  u8* out;
};

// Copies each part of each chunk to its place. A warp takes each share.
extern "C" __global__ void __launch_bounds__(THREADS) pack_parts(const PackJob job) {
  const i64 number = i64{blockIdx.x} * WARPS + threadIdx.x / WARP;
  if (number >= job.count) return;
  const Part part = job.parts[number];
  const int share = part.length / gridDim.y + 1, first = blockIdx.y * share;
  if (first < part.length)
    copy_bytes(job.out + part.to + first, part.from + first, min(share, int(part.length) - first));
}
