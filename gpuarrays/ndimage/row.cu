// Correlates along an axis that has fewer than RUN lines interleaved, such as x in an RGB image.
//
// A block takes a stretch of one flat row of `length * inner` values through shared memory, so
// that its loads and stores are coalesced. Thread t computes the results at t * RUN + j * inner.
// RUN is prime, so no two threads have the same result, nor two of a warp the same bank.
#include "line.cuh"

constexpr int SLOTS = RUN + 7;  // Values in shared memory for each thread. As in `line.py`.

// Fills the tile from `begin` to `end`. Its first place stands for the row's place `origin`.
__device__ inline void stage(const Job& job, const In* row, i64 origin, int begin, int end,
                             Real* tile) {
  const int thread = threadIdx.x, inner = static_cast<int>(job.inner);
  const auto held = [&](i64 at) { return static_cast<int>(min(max(at, i64{begin}), i64{end})); };
  const int low = held(-origin), within = held(job.axis.length * inner - origin) - low;
  const auto inside = [&](int at) { return static_cast<u32>(at - low) < static_cast<u32>(within); };

  // Loads under a condition would wait for each other, so the spare ones repeat the last.
  const In* in = row + (within ? origin + low : 0);
  const u32 last = max(within - 1, 0);
  Real values[SLOTS];
#pragma unroll
  for (int i = 0; i < SLOTS; ++i)
    values[i] = in[min(static_cast<u32>(thread - low + i * THREADS), last)];
#pragma unroll
  for (int i = 0; i < SLOTS; ++i) tile[thread + i * THREADS] = values[i];

  if (within == end - begin) return;
#pragma unroll 1
  for (int at = thread; at < end; at += THREADS) {
    if (at < begin || inside(at)) continue;
    const i64 column = ((origin + at) % inner + inner) % inner;
    const Walk walk(job.axis.length, job.axis.mode, (origin + at - column) / inner);
    tile[at] = value_at(job, row + column, walk);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) correlate_row(const Job job) {
  __shared__ Real tile[SLOTS * THREADS];
  const int thread = threadIdx.x, inner = static_cast<int>(job.inner);
  // The threads' results have gaps between them before `lead`.
  const int lead = (inner - 1) * (RUN - 1), stretch = THREADS * RUN - lead;
  const u32 stretches = static_cast<u32>(job.pieces), outer = blockIdx.x / stretches;
  const i64 start = i64{blockIdx.x - outer * stretches} * stretch;
  const int results = static_cast<int>(min(job.axis.count * inner - start, i64{stretch}));

  stage(job, job.in + outer * job.axis.length * inner, job.axis.first * inner + start - lead, lead,
        lead + results + static_cast<int>(job.axis.taps - 1) * inner, tile);
  __syncthreads();

  Real sums[RUN] = {};
  Real* const own = tile + thread * RUN;
  if (thread * RUN < lead + results) {
    const Real* in = own;
    const auto next = [&](bool wanted) {
      const Real value = wanted ? *in : 0;
      in += inner;
      return value;
    };
    accumulate(job, next, sums);
    divide(sums, job.divisor);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < RUN; ++j) own[j * inner] = sums[j];
  __syncthreads();

  Out* out = job.out + (outer * job.axis.count * inner + start + thread);
#pragma unroll
  for (int at = 0; at < RUN * THREADS; at += THREADS)
    if (at < results - thread) out[at] = cast<Out>(tile[lead + thread + at]);
}
