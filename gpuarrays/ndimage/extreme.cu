// The minimum or the maximum of several flat arrays, 16 bytes to a thread. NaN wins either way.
#include "lookups.cuh"

// A block takes a tile of the image, so that lookups in nearby rows hit the cache.
// `extreme.py` has the same numbers.
constexpr int ACROSS = 16, DOWN = 32;
constexpr int BATCH = 4;

struct Job {
  uint4* out;
  i64 size;          // In vectors.
  i64 pitch, tiles;  // The bytes of a row, and the tiles across it.
  i64 largest;
  i64 ends[4];  // The lookups are sorted by the word of a vector in which they start.
  u64 lookups[MOST_LOOKUPS];
};

template <bool LARGEST, bool PACKED = sizeof(In) <= 2>
struct Best {
  static constexpr int VALUES = 16 / sizeof(In);
  In best[VALUES];

  __device__ Best() {
    constexpr Key<In> NANS = !IS_FLOAT<In> ? 0 : (1ull << (sizeof(In) == 4 ? 23 : 52)) - 1;
    for (In& one : best) one = value_of<In>(LARGEST ? NANS : LAST_KEY<In> - NANS);
  }
  __device__ void add(const u32* words) {
    In values[VALUES];
    memcpy(values, words, 16);
    for (int j = 0; j < VALUES; ++j) {
      const In value = values[j];
      if (value != value || (LARGEST ? value > best[j] : value < best[j])) best[j] = value;
    }
  }
  __device__ uint4 result() const {
    uint4 vector;
    memcpy(&vector, best, 16);
    return vector;
  }
};

template <bool LARGEST>
struct Best<LARGEST, true> {
  u32 upper[4], moved_up[4];

  __device__ Best() {
    for (int j = 0; j < 4; ++j) upper[j] = moved_up[j] = LOSING_HALVES<LARGEST, IS_SIGNED<In>>;
  }
  __device__ void add(const u32* words) {
    for (int j = 0; j < 4; ++j) {
      upper[j] = best_halves<LARGEST, IS_SIGNED<In>>(upper[j], words[j]);
      moved_up[j] = best_halves<LARGEST, IS_SIGNED<In>>(moved_up[j], words[j] << 8);
    }
  }
  __device__ uint4 result() const {
    const auto word = [&](int j) {
      return sizeof(In) == 1 ? join_bytes(upper[j], moved_up[j]) : upper[j];
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

// Takes in COUNT lookups that start in one word. Their loads are in flight together.
template <int COUNT, class Best>
__device__ inline void look_up(const Job& job, int first, int word, i64 index, Best& best) {
  u32 words[COUNT][4];
#pragma unroll
  for (int k = 0; k < COUNT; ++k) {
    const uint4* source = aligned<uint4>(job.lookups[first + k]) + index;
    const uint4 a = __ldg(source), b = __ldg(source + 1);
    const u32 both[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    const u32 shift = sizeof(In) < 4 ? 8 * static_cast<u32>(job.lookups[first + k]) : 0;
    for (int j = 0; j < 4; ++j)
      words[k][j] = __funnelshift_r(both[word + j], both[word + j + 1], shift);
  }
  for (const u32* vector : words) best.add(vector);
}

template <bool LARGEST>
__device__ inline uint4 best_at(const Job& job, i64 index) {
  Best<LARGEST> best;
  int k = 0;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int end = static_cast<int>(job.ends[word]);
#pragma unroll 1
    for (; k + BATCH <= end; k += BATCH) look_up<BATCH>(job, k, word, index, best);
#pragma unroll 1
    for (; k < end; ++k) look_up<1>(job, k, word, index, best);
  }
  return best.result();
}

extern "C" __global__ void __launch_bounds__(THREADS) extreme(const Job job) {
  const u32 tiles = static_cast<u32>(job.tiles);
  const i64 top = i64{blockIdx.x / tiles} * DOWN;
  const i64 column = i64{blockIdx.x % tiles} * ACROSS + threadIdx.x % ACROSS;
#pragma unroll 1
  for (i64 row = top + threadIdx.x / ACROSS; row < top + DOWN; row += THREADS / ACROSS) {
    const i64 index = (row * job.pitch >> 4) + column;
    if (index >= min((row + 1) * job.pitch >> 4, job.size)) continue;
    job.out[index] = job.largest ? best_at<true>(job, index) : best_at<false>(job, index);
  }
}
