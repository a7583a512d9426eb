// The stages of a flood, which flooding.py describes.
//
// Levels and steps both start high and only fall, so they end the same in whatever order they are
// lowered. A thread block loads a tile and its halo, and passes each change on to the neighbours
// through a queue. It changes nothing in the halo, but wakes the tile that lies there for the next
// round. The first round visits all tiles, and each later one only those that were woken.
#include "../runtime/numbers.cuh"

constexpr int CELL_BITS = 10;
constexpr int CELLS = 1 << CELL_BITS;  // Of a tile with its halo. Each edge is a power of two.
constexpr int EACH = CELLS / THREADS;
constexpr int CORE = 13, SIDES = 27;  // The place of a cell among the 3 x 3 x 3 tiles round it.
constexpr int HOPS = 48;              // How far up its parents a pixel goes in one round.
constexpr int FOLLOWED = 4;           // Pixels for each thread.

using Level = Key<Real>;
template <class T>
constexpr T NEVER = ~T{0};
constexpr u32 NOWHERE = ~0u;

struct Job {
  const In* image;
  const Out* markers;
  const u8* mask;  // It may be null.
  Level* levels;
  u32* steps;
  u32* parents;
  Out* labels;
  const int* moves;  // From a cell to each neighbour, and then zeros.
  i64 neighbours, lane_bits;
  i64 shape[3], bits[3], halo[3], tiles[3];
  // Three counts of woken tiles and two lists of them, which the rounds use in turn. Between those
  // is the last round that each tile was woken for.
  u32* work;
  i64 round;

  __device__ u32 tile_count() const { return u32(tiles[0]) * u32(tiles[1]) * u32(tiles[2]); }
  __device__ u32* count(int later) const { return work + (u32(round) + later) % 3; }
  __device__ u32* stamps() const { return work + 3; }
  __device__ u32* list(int later) const {
    return stamps() + tile_count() * (1 + (u32(round) + later) % 2);
  }

  __device__ u32 along(int axis, u32 cell) const {
    const int shift = axis == 2 ? 0 : axis == 1 ? int(bits[2]) : int(bits[1]) + int(bits[2]);
    return cell >> shift & ((1u << int(bits[axis])) - 1);
  }
  __device__ u32 core(int axis) const { return (1u << int(bits[axis])) - 2 * u32(halo[axis]); }

  __device__ int side(u32 cell) const {
    int found = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const int at = int(along(axis, cell)) - int(halo[axis]);
      found = 3 * found + (at >= 0) + (at >= int(core(axis)));
    }
    return found;
  }
};

struct Tile {
  u32 number, corner[3];

  __device__ Tile(const Job& job, u32 tile) : number(tile) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      corner[axis] = tile % u32(job.tiles[axis]) * job.core(axis) - u32(job.halo[axis]);
      tile /= u32(job.tiles[axis]);
    }
  }

  __device__ u32 pixel(const Job& job, u32 cell) const {
    u32 index = 0;
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const u32 at = corner[axis] + job.along(axis, cell);
      inside &= at < u32(job.shape[axis]);
      index = index * u32(job.shape[axis]) + at;
    }
    return inside ? index : NOWHERE;
  }

  __device__ void wake(const Job& job, int side) const {
    const u32 down = job.tiles[1], across = job.tiles[2], next = job.round + 1;
    const u32 tile = number + ((side / 9 - 1) * down + side / 3 % 3 - 1) * across + side % 3 - 1;
    if (atomicExch(job.stamps() + tile, next) != next)
      job.list(1)[atomicAdd(job.count(1), 1u)] = tile;
  }
};

// Both zeros are one height, and NaN is the highest that water reaches.
__device__ inline Level height_of(In value) {
  const Level key = key_of(static_cast<Real>(value));
  return key == TOP_BIT<Real> - 1 || key == NEVER<Level> ? key + (key < TOP_BIT<Real> ? 1 : -1)
                                                         : key;
}

__device__ inline u32 own_cell(int n) { return n * THREADS + threadIdx.x; }

// Bit n is set if the thread's cell n is in the core.
__device__ inline u32 own_core(const Job& job) {
  u32 found = 0;
#pragma unroll
  for (int n = 0; n < EACH; ++n) found |= u32(job.side(own_cell(n)) == CORE) << n;
  return found;
}

// A stage has a value for each cell, and the ground that it spreads over.
struct Levels {
  using Value = Level;
  static __device__ Value* stored(const Job& job) { return job.levels; }
  static __device__ Value offer(Value value, Level, Level ground) { return max(value, ground); }

  static __device__ void load(const Job& job, u32 pixel, Value& value, Level& ground) {
    ground = height_of(job.image[pixel]);
    if (job.mask && !job.mask[pixel]) ground = NEVER<Level>;
    value = job.round ? job.levels[pixel] : job.markers[pixel] ? ground : NEVER<Value>;
  }
};

struct Steps {
  using Value = u32;
  static __device__ Value* stored(const Job& job) { return job.steps; }
  static __device__ Value offer(Value value, Level from, Level to) {
    return from == to ? value + 1 : NEVER<Value>;
  }

  static __device__ void load(const Job& job, u32 pixel, Value& value, Level& ground) {
    ground = job.levels[pixel];
    value = job.round ? job.steps[pixel] : job.markers[pixel] ? 0 : NEVER<Value>;
    if (ground == NEVER<Level>) value = NEVER<Value>;
  }
};

template <class Stage, bool IS_STEPS>
__device__ inline void settle(const Job& job) {
  using Value = typename Stage::Value;
  __shared__ Value values[CELLS];
  __shared__ Level grounds[CELLS];
  __shared__ u16 queues[2][CELLS];
  __shared__ u32 queued[2][CELLS / 32], lengths[3], woken;

  const u32 count = job.round ? *job.count(0) : job.tile_count();
  if (!blockIdx.x && !threadIdx.x) *job.count(2) = 0;
  if (blockIdx.x >= count) return;
  // A thread keeps to one neighbour, of whichever cells it takes from the queue.
  const int lane_bits = job.lane_bits, move = job.moves[threadIdx.x & ((1 << lane_bits) - 1)];
  const u32 in_core = own_core(job);

  for (u32 turn = blockIdx.x; turn < count; turn += gridDim.x) {
    const Tile tile(job, job.round ? job.list(0)[turn] : turn);
    u32 pixels[EACH];
    Value before[EACH];
    if (threadIdx.x < 3) lengths[threadIdx.x] = 0;
    if (threadIdx.x < CELLS / 32) queued[0][threadIdx.x] = 0;
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      Level ground;
      pixels[n] = tile.pixel(job, own_cell(n));
      Stage::load(job, pixels[n] == NOWHERE ? 0 : pixels[n], before[n], ground);
      if (pixels[n] == NOWHERE) before[n] = NEVER<Value>, ground = NEVER<Level>;
      values[own_cell(n)] = before[n];
      grounds[own_cell(n)] = ground;
    }
    __syncthreads();
    if (!threadIdx.x) woken = 0;

    // After the first round the core agrees with itself, so only the halo has news.
    u32 starts = 0;
#pragma unroll
    for (int n = 0; n < EACH; ++n)
      starts |= u32(before[n] != NEVER<Value> && !(job.round && in_core >> n & 1)) << n;
    if (IS_STEPS && !job.round) {
      for (int n = 0; n < EACH; ++n) {
        const u32 cell = own_cell(n);
        const Level level = grounds[cell];
        if (!(in_core >> n & 1) || level == NEVER<Level>) continue;
        bool has_lower = false, has_equal = false;
        for (int k = 0; k < int(job.neighbours); ++k) {
          const Level other = grounds[cell + job.moves[k]];
          has_lower |= other < level, has_equal |= other == level;
        }
        if (has_lower) values[cell] = 0, starts |= u32(has_equal) << n;
      }
    }
    if (starts)
      for (u32 at = atomicAdd(lengths, u32(__popc(starts))); starts; starts &= starts - 1)
        queues[0][at++] = own_cell(31 - __clz(starts & -starts));
    __syncthreads();

    for (int now = 0, side = 0; const u32 length = lengths[now]; side ^= 1) {
      const int next = now == 2 ? 0 : now + 1;
      if (!threadIdx.x) lengths[3 - now - next] = 0;
      if (threadIdx.x < CELLS / 32) queued[side ^ 1][threadIdx.x] = 0;
      for (u32 at = threadIdx.x >> lane_bits; at < length; at += THREADS >> lane_bits) {
        // A move that leaves the tile starts in the halo, and wraps round into the halo.
        const u32 from = queues[side][at], to = (from + move) % CELLS, bit = 1u << to % 32;
        const Value offer = Stage::offer(values[from], grounds[from], grounds[to]);
        if (offer >= values[to]) continue;
        if (const int there = job.side(to); there != CORE) {
          if (job.side(from) == CORE) atomicOr(&woken, 1u << there);
        } else if (atomicMin(values + to, offer) > offer &&
                   !(atomicOr(queued[side] + to / 32, bit) & bit)) {
          queues[side ^ 1][atomicAdd(lengths + next, 1u)] = to;
        }
      }
      now = next;
      __syncthreads();
    }

#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      const Value value = values[own_cell(n)];
      if (in_core >> n & 1 && pixels[n] != NOWHERE && (!job.round || value != before[n]))
        Stage::stored(job)[pixels[n]] = value;
    }
    if (threadIdx.x < SIDES && woken >> threadIdx.x & 1) tile.wake(job, threadIdx.x);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) find_levels(const Job job) {
  settle<Levels, false>(job);
}

extern "C" __global__ void __launch_bounds__(THREADS) count_steps(const Job job) {
  settle<Steps, true>(job);
}

// A marker is its own parent, and a pixel that stays dry has none.
extern "C" __global__ void __launch_bounds__(THREADS) find_parents(const Job job) {
  __shared__ Level levels[CELLS];
  __shared__ u32 steps[CELLS];
  const Tile tile(job, blockIdx.x);
  u32 marked = 0;
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const u32 pixel = tile.pixel(job, own_cell(n)), safe = pixel == NOWHERE ? 0 : pixel;
    const Level level = job.levels[safe];
    levels[own_cell(n)] = pixel == NOWHERE ? NEVER<Level> : level;
    steps[own_cell(n)] = job.steps[safe];
    marked |= u32(job.markers[safe] != 0) << n;
  }
  __syncthreads();
  for (int n = 0; n < EACH; ++n) {
    const u32 cell = own_cell(n), pixel = tile.pixel(job, cell);
    if (pixel == NOWHERE || job.side(cell) != CORE) continue;
    Level lowest = levels[cell];
    u32 parent = cell, fewest = steps[cell];
    if (lowest != NEVER<Level> && !(marked >> n & 1))
      for (int k = 0; k < int(job.neighbours); ++k) {
        const u32 other = cell + job.moves[k], count = steps[other];
        const Level level = levels[other];
        if (level < lowest || (level == lowest && count < fewest))
          parent = other, lowest = level, fewest = count;
      }
    job.parents[pixel] = lowest == NEVER<Level> ? NOWHERE : tile.pixel(job, parent);
  }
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
  for (int hop = 0; moved && hop < HOPS; ++hop) {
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
    if (moved && at[n] != NOWHERE) job.parents[pixel] = at[n];
    if (pixel < size) job.labels[pixel] = at[n] == NOWHERE ? 0 : job.markers[at[n]];
  }
}
