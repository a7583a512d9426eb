// One pass of `nearest.py`: for each pixel of a line, the least of square + weight * gap * gap over
// the line's pixels, which are its candidates.
//
// The lines run down the first axis, so that a warp reads neighbouring values. The results are
// stored transposed, which puts the next pass's axis first. A thread answers TILE queries together.
// Where it would have far to look, launches with larger strides have gone before and left their
// winners. The winner of a query lies between those of the queries on either side of it.
#include "../runtime/numbers.cuh"

#ifndef FIRST  // Whether this is the first pass, which has no squares yet.
#define FIRST false
#endif
constexpr bool LABELS = !IS_FLOAT<Out>;
constexpr int TILE = 8;   // As in `nearest.py`.
constexpr int BATCH = 8;  // Loads that are in flight together.
constexpr int ROWS = WARPS * TILE;

struct Job {
  const In* pixels;  // The labels. Without labels, the mask in the first pass.
  const Real* squares;
  i64 length, lines;
  i64 weight, limit;         // A square of `limit` or more is out of reach.
  i64 first, stride, count;  // The queries.
  const int* bounds;         // The winners at TILE times the stride, if there are any.
  int* winners;              // The result, if the stride is not 1. Otherwise, any of these:
  Real* out_squares;
  Out* out;  // Labels or distances.
  double unit, cap;
};

// Candidates in a row, leading away from the queries.
struct Walk {
  int at, step, left;
};

template <bool COARSE>
struct Search {
  const Job& job;
  const i64 line;
  const int first, stride;
  const Real limit;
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
#pragma unroll
    for (int k = 0; k < TILE; ++k) {
      if ((sum < best[k]) | (LABELS & (sum == best[k]) & (own < label[k])))
        best[k] = sum, label[k] = own, winner[k] = at;
      sum += rise, rise += 2 * weight * step * step;
    }
  }

  // Past the walk's end, it gives `none`. With indices, a load takes twice the instructions.
  template <class T>
  __device__ void load(const T* values, const Walk& walk, T none, T (&batch)[BATCH]) const {
    u64 address = reinterpret_cast<u64>(values + walk.at * job.lines + line);
    const i64 bytes = walk.step * job.lines * i64{sizeof(T)};
#pragma unroll
    for (int k = 0; k < BATCH; ++k, address += bytes)
      batch[k] = k < walk.left ? __ldg(reinterpret_cast<const T*>(address)) : none;
  }

  __device__ static bool is_site(In pixel) { return (pixel != 0) == LABELS; }

  // Tries the next BATCH candidates of a walk.
  __device__ void advance(Walk& walk) {
    const Real cost = least_cost(walk.at);
    if (!may_win(cost)) {
      walk.left = 0;
      return;
    }
    Real squares[BATCH], least = limit;
    In labels[BATCH] = {};
    if (FIRST) {
      load<In>(job.pixels, walk, !LABELS, labels);
      for (int k = 0; k < BATCH; ++k) squares[k] = is_site(labels[k]) ? 0 : limit;
    } else {
      load(job.squares, walk, limit, squares);
    }
    for (const Real square : squares) least = min(least, square);
    if (least < limit && may_win(least + cost)) {
      if (LABELS && !FIRST) load<In>(job.pixels, walk, 0, labels);
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        if (squares[k] == limit || !may_win(squares[k] + cost)) continue;
        offer(walk.at + k * walk.step, squares[k], labels[k]);
        if (FIRST && cost) {  // A site beyond the queries hides all behind it.
          walk.left = 0;
          break;
        }
      }
      worst = 0;
      for (const Real square : best) worst = max(worst, square);
    }
    walk.at += BATCH * walk.step, walk.left -= BATCH;
  }

  __device__ Search(const Job& job, i64 line, int tile)
      : job(job),
        line(line),
        first(job.first + tile * TILE * job.stride),
        stride(COARSE ? job.stride : 1),
        limit(job.limit),
        worst(limit) {
    for (int k = 0; k < TILE; ++k) best[k] = limit, label[k] = 0, winner[k] = 0;
    if (line >= job.lines || i64{tile} * TILE >= job.count) return;
    int low = 0, high = job.length - 1;
    if (job.bounds) {
      int ends[] = {job.bounds[tile * job.lines + line], job.bounds[(tile + 1) * job.lines + line]};
      if (FIRST) {  // There is no site nearer to a query than its winner.
        for (const int at : ends)
          if (const i64 index = at * job.lines + line; at <= high && is_site(job.pixels[index]))
            offer(at, 0, job.pixels[index]);
        const int next = first + TILE * stride;
        ends[0] = first + abs(first - ends[0]), ends[1] = next - abs(next - ends[1]);
      }
      low = ends[0], high = min(high, ends[1]);
    }
    const int middle = max(low, min(first, high + 1));
    Walk walk{middle, 1, high + 1 - middle}, other{middle - 1, -1, middle - low};
    while (walk.left > 0 || other.left > 0) {
      if (walk.left > 0) advance(walk);
      if (other.left > 0) {
        const Walk waiting = walk;
        walk = other, other = waiting;
      }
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
  const int lines = min(job.lines - left, i64{WARP});
  i64 index = (left + warp) * job.count + top + lane;
#pragma unroll
  for (int k = 0; k < TILE; ++k, index += WARPS * job.count)
    if (const int n = warp + k * WARPS; n < lines) out[index] = tile[n][lane];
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
