// The stages of a flood, which flooding.py describes.
//
// Levels and steps both start high and only fall, so they end the same in whatever order they are
// lowered. A thread block loads a tile and its halo, and passes each change on to the neighbours
// through a queue. It changes nothing in the halo, but wakes the tile that lies there for the next
// round. The first round visits all tiles, and each later one only those that were woken.
#include "../runtime/numbers.cuh"

// flood_tiles.py gives these. A side is one of the 3 x 3 x 3 places round a pixel or a tile.
#ifndef EDGES
#define EDGES 1, 32, 32  // Of a tile with its halo; powers of two.
#define HALO 0, 1, 1
#define NEIGHBOURS 10, 12, 14, 16  // Their sides. Spare lanes repeat the last.
#endif

template <class... Rest>
__device__ constexpr int pick(int n, int first, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) return n ? pick(n - 1, rest...) : first;
  else return first;
}
template <int... VALUES>
constexpr int COUNT = sizeof...(VALUES);
template <int... VALUES>
constexpr int PRODUCT = (VALUES * ...);

constexpr int CELLS = PRODUCT<EDGES>, EACH = CELLS / THREADS;
constexpr int SIDES = 27;
constexpr int MOVES = COUNT<NEIGHBOURS>;
constexpr int LANES = MOVES <= 4 ? 4 : MOVES <= 8 ? 8 : 32;  // Threads for each cell in the queue.
constexpr int HOPS = 48;     // How far up its parents a pixel goes in one round.
constexpr int FEW_HOPS = 4;  // A path this short is not worth shortening.
constexpr int FOLLOWED = 4;  // Pixels for each thread there.

using Level = Key<Real>;
template <class T>
constexpr T NEVER = ~T{0};
constexpr u32 NOWHERE = ~0u;

// Blocks on one multiprocessor. They mostly wait, so more are worth having fewer registers.
#if __CUDA_ARCH__ >= 800
constexpr int RESIDENT = sizeof(Level) == 4 ? 12 : 10;
#else
constexpr int RESIDENT = 4;
#endif

__device__ constexpr u32 edge(int axis) { return pick(axis, EDGES); }
__device__ constexpr u32 halo(int axis) { return pick(axis, HALO); }
__device__ constexpr u32 core(int axis) { return edge(axis) - 2 * halo(axis); }

// How far away a side is, in an array with these rows and columns.
__device__ constexpr u32 distance_to(int side, u32 rows, u32 columns) {
  return ((side / 9 - 1) * rows + side / 3 % 3 - 1) * columns + side % 3 - 1;
}
__device__ constexpr u32 move_to(int k) {
  return distance_to(pick(k, NEIGHBOURS), edge(1), edge(2));
}

__device__ constexpr u32 along(int axis, u32 cell) {
  return cell / (axis == 2 ? 1 : axis == 1 ? edge(2) : edge(1) * edge(2)) % edge(axis);
}

__device__ inline bool in_core(u32 cell) {
  return along(0, cell) - halo(0) < core(0) && along(1, cell) - halo(1) < core(1) &&
         along(2, cell) - halo(2) < core(2);
}

__device__ inline int side_of(u32 cell) {
  int side = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis)
    side = 3 * side + (along(axis, cell) >= halo(axis)) +
           (along(axis, cell) >= halo(axis) + core(axis));
  return side;
}

__device__ inline u32 own_cell(int n) { return n * THREADS + threadIdx.x % THREADS; }

struct Job {
  const In* image;
  const Out* markers;
  const u8* mask;  // It may be null.
  Level* levels;
  u32* steps;
  u32* parents;
  Out* labels;
  i64 shape[3], tiles[3];
  // Three counts of woken tiles and two lists of them, which the rounds use in turn. Between those
  // is the last round that each tile was woken for.
  u32* work;
  i64 round;

  __device__ u32 index(u32 z, u32 y, u32 x) const {
    return (z * u32(shape[1]) + y) * u32(shape[2]) + x;
  }
  // From the pixel at a tile's corner to that of a cell.
  __device__ u32 distance(u32 cell) const {
    return index(along(0, cell), along(1, cell), along(2, cell));
  }

  __device__ u32* count(int later) const { return work + (u32(round) + later) % 3; }
  __device__ u32* stamps() const { return work + 3; }
  __device__ u32* list(int later) const {
    return stamps() + tiles[0] * tiles[1] * tiles[2] * (1 + (u32(round) + later) % 2);
  }

  __device__ void wake(u32 tile) const {
    const u32 next = round + 1;
    if (atomicExch(stamps() + tile, next) != next) list(1)[atomicAdd(count(1), 1u)] = tile;
  }
};

// Where a thread's own cells lie in the image.
struct Place {
  u32 first[3];

  __device__ Place(const Job& job, u32 tile) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      const u32 further = axis ? tile / u32(job.tiles[axis]) : 0;
      tile -= further * u32(job.tiles[axis]);
      first[axis] = tile * core(axis) - halo(axis) + along(axis, own_cell(0));
      tile = further;
    }
  }

  __device__ bool has(const Job& job, int n) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis)
      inside &= first[axis] + along(axis, n * THREADS) < u32(job.shape[axis]);
    return inside;
  }

  __device__ u32 pixel(const Job& job, int n) const {
    return job.index(first[0], first[1], first[2]) + job.distance(n * THREADS);
  }
};

// A stage has a value for each cell, and the ground that it spreads over.
struct Levels {
  using Value = Level;
  static constexpr bool STARTS_AT_SLOPES = false;
  static __device__ Value* stored(const Job& job) { return job.levels; }
  static __device__ Value at_marker(Level ground) { return ground; }
  static __device__ Value offer(Value value, Level, Level to) { return max(value, to); }

  // Both zeros are one height, and NaN is the highest that water reaches.
  static __device__ Level ground(const Job& job, u32 pixel) {
    const Level key = key_of<Real>(job.image[pixel]);
    const Level height = key == TOP_BIT<Real> - 1 ? key + 1 : min(key, NEVER<Level> - 1);
    return !job.mask || job.mask[pixel] ? height : NEVER<Level>;
  }
};

struct Steps {
  using Value = u32;
  static constexpr bool STARTS_AT_SLOPES = true;
  static __device__ Value* stored(const Job& job) { return job.steps; }
  static __device__ Value at_marker(Level) { return 0; }
  static __device__ Value offer(Value value, Level from, Level to) {
    return from == to ? value + 1 : NEVER<Value>;
  }
  static __device__ Level ground(const Job& job, u32 pixel) { return job.levels[pixel]; }
};

template <class Stage, bool IS_FIRST>
__device__ inline void settle(const Job& job, u32 tile) {
  using Value = typename Stage::Value;
  __shared__ Value values[CELLS];
  __shared__ Level grounds[CELLS];
  __shared__ u16 queues[2][CELLS];
  __shared__ u32 queued[2][CELLS / 32], lengths[3], woken;

  const Place place(job, tile);
  u32 starts = 0;
  if (threadIdx.x < 3) lengths[threadIdx.x] = 0;
  if (threadIdx.x < CELLS / 32) queued[0][threadIdx.x] = 0;
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const u32 pixel = place.has(job, n) ? place.pixel(job, n) : 0;
    Level ground = Stage::ground(job, pixel);
    Value value = NEVER<Value>;
    if (!IS_FIRST) value = Stage::stored(job)[pixel];
    else if (job.markers[pixel]) value = Stage::at_marker(ground);
    if (!place.has(job, n)) ground = NEVER<Level>;
    if (ground == NEVER<Level>) value = NEVER<Value>;
    values[own_cell(n)] = value;
    grounds[own_cell(n)] = ground;
    // After the first round the core agrees with itself, so only the halo has news.
    starts |= u32(value != NEVER<Value> && (IS_FIRST || !in_core(own_cell(n)))) << n;
  }
  __syncthreads();
  if (!threadIdx.x) woken = 0;
  if (IS_FIRST && Stage::STARTS_AT_SLOPES) {
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const u32 cell = own_cell(n);
      const Level level = grounds[cell];
      if (!in_core(cell) || level == NEVER<Level>) continue;
      bool has_lower = false, has_equal = false;
#pragma unroll
      for (int k = 0; k < MOVES; ++k) {
        const Level other = grounds[cell + move_to(k)];
        has_lower |= other < level, has_equal |= other == level;
      }
      if (has_lower) values[cell] = 0, starts |= u32(has_equal) << n;
    }
  }
  if (starts)
    for (u32 at = atomicAdd(lengths, u32(__popc(starts))); starts; starts &= starts - 1)
      queues[0][at++] = own_cell(31 - __clz(starts & -starts));
  __syncthreads();

  // A move that leaves the tile starts in the halo, and wraps round into the halo.
  const u32 move = move_to(threadIdx.x % LANES);
  for (int now = 0, turn = 0; const u32 length = lengths[now]; turn ^= 1) {
    const int next = now == 2 ? 0 : now + 1;
    if (threadIdx.x >= THREADS - CELLS / 32) {
      queued[turn ^ 1][THREADS - 1 - threadIdx.x] = 0;
      if (threadIdx.x == THREADS - 1) lengths[3 - now - next] = 0;
    }
    for (u32 at = threadIdx.x / LANES; at < length; at += THREADS / LANES) {
      const u32 from = queues[turn][at], to = (from + move) % CELLS, bit = 1u << to % 32;
      const Value offer = Stage::offer(values[from], grounds[from], grounds[to]);
      if (offer >= values[to]) continue;
      if (in_core(to)) {
        atomicMin(values + to, offer);
        if (!(atomicOr(queued[turn] + to / 32, bit) & bit))
          queues[turn ^ 1][atomicAdd(lengths + next, 1u)] = to;
      } else if (in_core(from)) {
        atomicOr(&woken, 1u << side_of(to));
      }
    }
    now = next;
    __syncthreads();
  }

#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const Value value = values[own_cell(n)];
    if (in_core(own_cell(n)) && (IS_FIRST ? place.has(job, n) : value != NEVER<Value>))
      Stage::stored(job)[place.pixel(job, n)] = value;
  }
  if (threadIdx.x < SIDES && woken >> threadIdx.x & 1)
    job.wake(tile + distance_to(threadIdx.x, job.tiles[1], job.tiles[2]));
}

template <class Stage>
__device__ inline void settle_woken(const Job& job) {
  if (!blockIdx.x && !threadIdx.x) *job.count(2) = 0;
  for (u32 at = blockIdx.x, count = *job.count(0); at < count; at += gridDim.x) {
    settle<Stage, false>(job, job.list(0)[at]);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) start_levels(const Job job) {
  settle<Levels, true>(job, blockIdx.x);
}
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) lower_levels(const Job job) {
  settle_woken<Levels>(job);
}
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) start_steps(const Job job) {
  settle<Steps, true>(job, blockIdx.x);
}
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) lower_steps(const Job job) {
  settle_woken<Steps>(job);
}

// What is stored as a pixel's parent is its first ancestor that is a marker or lies in another
// tile. A marker is its own, and a pixel that stays dry has none.
extern "C" __global__ void __launch_bounds__(THREADS) find_parents(const Job job) {
  __shared__ Level levels[CELLS];
  __shared__ u32 steps[CELLS];
  __shared__ u16 parents[CELLS];
  const Place place(job, blockIdx.x);
  u32 marked = 0, ancestors[EACH];
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const u32 pixel = place.has(job, n) ? place.pixel(job, n) : 0;
    const Level level = job.levels[pixel];
    levels[own_cell(n)] = place.has(job, n) ? level : NEVER<Level>;
    steps[own_cell(n)] = job.steps[pixel];
    marked |= u32(job.markers[pixel] != 0) << n;
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const u32 cell = ancestors[n] = own_cell(n);
    Level lowest = levels[cell];
    if (lowest == NEVER<Level> || !in_core(cell) || marked >> n & 1) continue;
    u32 fewest = steps[cell];
#pragma unroll
    for (int k = 0; k < MOVES; ++k) {
      const u32 other = cell + move_to(k), count = steps[other];
      const Level level = levels[other];
      if (level < lowest || (level == lowest && count < fewest))
        ancestors[n] = other, lowest = level, fewest = count;
    }
  }
  for (bool moved = true; __syncthreads_or(moved);) {
#pragma unroll
    for (int n = 0; n < EACH; ++n) parents[own_cell(n)] = ancestors[n];
    __syncthreads();
    moved = false;
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const u32 further = parents[ancestors[n]];
      moved |= further != ancestors[n];
      ancestors[n] = further;
    }
  }
  const u32 corner = place.pixel(job, 0) - job.distance(own_cell(0));
#pragma unroll
  for (int n = 0; n < EACH; ++n)
    if (place.has(job, n) && in_core(own_cell(n)))
      job.parents[place.pixel(job, n)] =
          levels[own_cell(n)] == NEVER<Level> ? NOWHERE : corner + job.distance(ancestors[n]);
}

// A pixel's parent becomes the furthest ancestor found, so that long paths shrink in few rounds.
// Others may read it before or after, since any ancestor serves.
extern "C" __global__ void __launch_bounds__(THREADS) follow_parents(const Job job) {
  if (!blockIdx.x && !threadIdx.x) *job.count(2) = 0;
  const u64 size = job.shape[0] * job.shape[1] * job.shape[2];
  const u64 first = u64(blockIdx.x) * FOLLOWED * THREADS + threadIdx.x;
  u32 at[FOLLOWED];
#pragma unroll
  for (int n = 0; n < FOLLOWED; ++n)
    at[n] = first + n * THREADS < size ? job.parents[first + n * THREADS] : NOWHERE;
  bool moved = true;
  int hops = 0;
  for (; moved && hops < HOPS; ++hops) {
    moved = false;
#pragma unroll
    for (int n = 0; n < FOLLOWED; ++n) {
      const u32 next = at[n] == NOWHERE ? NOWHERE : job.parents[at[n]];
      moved |= next != at[n];
      at[n] = next;
    }
  }
  if (moved) *job.count(1) = 1;
#pragma unroll
  for (int n = 0; n < FOLLOWED; ++n) {
    const u64 pixel = first + n * THREADS;
    if (hops > FEW_HOPS && at[n] != NOWHERE) job.parents[pixel] = at[n];
    if (pixel < size) job.labels[pixel] = at[n] == NOWHERE ? 0 : job.markers[at[n]];
  }
}
