// One pass of `nearest.py`: for each pixel of a line, the least of square + weight * gap * gap over
// the line's pixels, which are its candidates.
//
// The lines run down the first axis, so that a warp reads neighbouring values. The results are
// stored transposed, which puts the next pass's axis first. A thread answers TILE queries together.
// Where it would have far to look, launches with larger strides have gone before and left their
// winners. The winner of a query lies between those of the queries on either side of it.
#include "../runtime/numbers.cuh"

constexpr bool LABELS = !IS_FLOAT<Out>;
constexpr int TILE = 8;   // As in `nearest.py`.
constexpr int BATCH = 4;  // Loads that are in flight together.
constexpr int ROWS = WARPS * TILE;

struct Job {
  const In* pixels;     // The labels. Without labels, the mask in the first pass.
  const Real* squares;  // None in the first pass.
  i64 length, lines;
  i64 weight, limit;         // A square of `limit` or more is out of reach.
  i64 first, stride, count;  // The queries.
  const int* bounds;         // The winners at TILE times the stride, if there are any.
  int* winners;              // The result, if the stride is not 1. Otherwise, any of these:
  Real* out_squares;
  Out* out;  // Labels or distances.
  double unit, cap;
};

template <bool COARSE>
struct Search {
  const Job& job;
  const i64 line;
  const int first, stride;
  Real best[TILE], worst;
  In label[TILE];
  int winner[TILE];

  // From a candidate to the stretch of the line that holds the queries.
  __device__ Real least_cost(int at) const {
    const Real gap = max(0, max(first - at, at - first - (TILE - 1) * stride));
    return static_cast<Real>(job.weight) * gap * gap;
  }

  // Of labels that are equally near, the smallest wins.
  __device__ bool may_win(Real square) const { return LABELS ? square <= worst : square < worst; }

  __device__ void offer(int at, Real square, In own) {
    const Real weight = job.weight, gap = first - at, step = stride;
    Real sum = square + weight * gap * gap, rise = weight * step * (2 * gap + step);
    worst = 0;
#pragma unroll
    for (int k = 0; k < TILE; ++k) {
      if (sum < best[k] || (LABELS && sum == best[k] && own < label[k]))
        best[k] = sum, label[k] = own, winner[k] = at;
      worst = max(worst, best[k]);
      sum += rise, rise += 2 * weight * step * step;
    }
  }

  // Tries the next candidates away from the queries, and counts down how many are left.
  __device__ void advance(int& at, int step, int& left) {
    if (left <= 0 || !may_win(least_cost(at))) {
      left = 0;
      return;
    }
    const Real limit = job.limit;
    Real squares[BATCH];
    In pixels[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      const i64 index = (at + min(k, left - 1) * step) * job.lines + line;
      pixels[k] = LABELS || !job.squares ? __ldg(job.pixels + index) : 0;
      squares[k] = job.squares                  ? __ldg(job.squares + index)
                   : (pixels[k] != 0) == LABELS ? 0
                                                : limit;
    }
#pragma unroll
    for (int k = 0; k < BATCH; ++k, at += step)
      if (k < left && squares[k] < limit && may_win(squares[k] + least_cost(at)))
        offer(at, squares[k], pixels[k]);
    left -= BATCH;
  }

  __device__ Search(const Job& job, i64 line, int tile)
      : job(job),
        line(line),
        first(job.first + tile * TILE * job.stride),
        stride(COARSE ? job.stride : 1),
        worst(job.limit) {
    for (int k = 0; k < TILE; ++k) best[k] = worst, label[k] = 0, winner[k] = 0;
    if (line >= job.lines || i64{tile} * TILE >= job.count) return;
    int low = 0, high = job.length - 1;
    if (job.bounds) {
      low = max(low, job.bounds[tile * job.lines + line]);
      high = min(high, job.bounds[(tile + 1) * job.lines + line]);
    }
    int up = max(low, min(first, high + 1)), down = up - 1;
    for (int above = high + 1 - up, below = up - low; above > 0 || below > 0;) {
      advance(up, 1, above);
      advance(down, -1, below);
    }
  }
};

// Stores the block's results, so that a warp writes ROWS neighbouring values of one line.
template <class T, class Value>
__device__ inline void store(const Job& job, T* out, i64 left, i64 top, Value value) {
  __shared__ T tile[WARP][ROWS + 1];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
#pragma unroll
  for (int k = 0; k < TILE; ++k) tile[lane][warp * TILE + k] = value(k);
  __syncthreads();
  if (top + lane >= job.count) return;
  for (int n = warp; n < WARP && left + n < job.lines; n += WARPS)
    out[(left + n) * job.count + top + lane] = tile[n][lane];
}

extern "C" __global__ void __launch_bounds__(THREADS) nearest(const Job job) {
  static_assert(ROWS == WARP);
  const u32 across = (job.lines + WARP - 1) / WARP;
  const i64 left = i64{blockIdx.x % across} * WARP, line = left + threadIdx.x % WARP;
  const int top = blockIdx.x / across * ROWS, tile = top / TILE + threadIdx.x / WARP;
  const Real limit = job.limit;
  if (job.winners) {
    const Search<true> found(job, line, tile);
    // If nothing is within a query's reach, nothing beyond it is within that of its neighbours.
#pragma unroll
    for (int k = 0; k < TILE; ++k)
      if (const i64 row = tile * TILE + k; line < job.lines && row < job.count)
        job.winners[row * job.lines + line] =
            found.best[k] < limit ? found.winner[k] : found.first + k * found.stride;
    return;
  }
  const Search<false> found(job, line, tile);
  if (job.out_squares) store(job, job.out_squares, left, top, [&](int k) { return found.best[k]; });
  if (job.out)
    store(job, job.out, left, top, [&](int k) -> Out {
      const Real square = found.best[k];
      if constexpr (LABELS) return square < limit ? found.label[k] : 0;
      else if (square == 0) return 0;
      else return square < limit ? fmin(sqrt(double(square)) * job.unit, job.cap) : job.cap;
    });
}
