// Finds the runs of a block, joins them into pieces, and paints them. `runs.py` has the terms.
#include "../runtime/kernel.cuh"

constexpr u32 LONGEST = 256;  // No run crosses a multiple of this, so its length fits in a byte.
constexpr int PAINTERS = 8;   // Threads for each run.
constexpr int BATCH = 16;     // Pixels of background for each thread.

struct Runs {
  u32* start;
  u8* further;
  i64 count;
};

__device__ inline i64 thread_number() { return i64{blockIdx.x} * THREADS + threadIdx.x; }
__device__ inline int lowest_bit(u32 word) { return __ffsll(word) - 1; }

// A word has a bit for each of 32 pixels. The last word includes the place just past the block.
struct Scan {
  const In* block;
  i64 size;
  i64 width;
  u32* edges;   // The pixel cannot continue a run.
  u32* starts;  // It begins one.
  u32* counts;  // Of the starts in each word. `list_runs` gets their running sums.
  Runs runs;
};

// A thread for each word. Its warp reads the pixels of its 32 words together.
extern "C" __global__ void __launch_bounds__(THREADS) mark_runs(const Scan job) {
  const i64 word = thread_number();
  const int lane = threadIdx.x % WARP;
  const i64 first = (word - lane) * WARP + lane;
  u32 edges = 0, members = 0;
#pragma unroll 8
  for (int n = 0; n < WARP; ++n) {
    const i64 at = first + n * WARP;
    const In value = at < job.size ? __ldg(job.block + at) : 0;
    const In before = 0 < at && at <= job.size ? __ldg(job.block + at - 1) : 0;
    const u32 differs = __ballot_sync(~0u, value != before),
              is_set = __ballot_sync(~0u, value != 0);
    if (n == lane) edges = differs, members = is_set;
  }
  if (word * WARP > job.size) return;
  const u32 at = word * WARP, width = job.width;
  if (at % LONGEST == 0) edges |= 1;
  for (u64 row = (width - at % width) % width; row < WARP; row += width) edges |= 1u << row;
  job.edges[word] = edges;
  job.starts[word] = edges & members;
  job.counts[word] = __popc(edges & members);
}

extern "C" __global__ void __launch_bounds__(THREADS) list_runs(const Scan job) {
  const i64 word = thread_number();
  if (word * WARP > job.size) return;
  u32 starts = job.starts[word];
  for (u32 run = job.counts[word] - __popc(starts); starts; starts &= starts - 1, ++run) {
    const int bit = lowest_bit(starts);
    i64 last = word;
    u32 later = job.edges[word] & (~1u << bit);
    while (!later) later = job.edges[++last];
    job.runs.start[run] = word * WARP + bit;
    job.runs.further[run] = (last - word) * WARP + lowest_bit(later) - bit - 1;
  }
}

// A tree for each piece, whose root is its first run. Many threads change it at once. A thread may
// read a stale parent from its cache, but that is still an ancestor, and only `atomicCAS` decides
// what is a root.
struct Forest {
  u32* back;  // How many runs earlier each run's parent is, or 0 at a root.

  // It shortens the path as it goes.
  __device__ u32 root(u32 run) const {
    for (u32 up = run - back[run]; up != run;) {
      const u32 above = up - back[up];
      if (above != up) back[run] = run - above;
      run = up, up = above;
    }
    return run;
  }

  __device__ void unite(u32 a, u32 b) const {
    for (a = root(a), b = root(b); a != b;) {
      const u32 later = max(a, b), earlier = min(a, b);
      const u32 found = atomicCAS(back + later, 0u, later - earlier);
      if (!found) return;
      a = root(later - found), b = earlier;
    }
  }
};

struct Neighbours {
  Runs runs;
  Forest forest;
  const i64* shape;  // Each direction follows it, as a step along each axis.
  i64 axes;
  i64 directions;
};

// A thread for each run. Every direction leads to earlier pixels.
extern "C" __global__ void __launch_bounds__(THREADS) join_neighbours(const Neighbours job) {
  const i64 run = thread_number();
  const Runs& runs = job.runs;
  if (run >= runs.count) return;
  const u32 start = runs.start[run], width = job.shape[job.axes - 1];
  const i64 x = start % width, last_x = x + runs.further[run];
  for (int direction = 1; direction <= job.directions; ++direction) {
    const i64* step = job.shape + direction * job.axes;
    i64 row = start - x, stride = width;
    u32 rest = start / width;
    bool is_inside = true;
    for (int axis = job.axes - 2; axis >= 0; --axis) {
      const u32 length = job.shape[axis];
      const i64 along = rest % length + step[axis];
      is_inside &= 0 <= along && along < length;
      row += step[axis] * stride;
      rest /= length, stride *= length;
    }
    const i64 low = row + max(x + step[job.axes - 1], i64{0});
    const i64 high = row + min(last_x + step[job.axes - 1], i64{width} - 1);
    if (!is_inside || low > high) continue;
    // Find the first run that starts after `high`. There is at most one run to a pixel.
    u32 after = max(run - max(start - high, i64{0}), i64{0});
    for (u32 end = run; after < end;) {
      const u32 middle = after + (end - after) / 2;
      if (runs.start[middle] <= high) after = middle + 1;
      else end = middle;
    }
    while (after-- && runs.start[after] + runs.further[after] >= low) job.forest.unite(run, after);
  }
}

struct Equals {
  Runs runs;
  Forest forest;
  const In* block;
  u32* table;  // A hash table of some run of each value, counted from 1.
  i64 slots;
};

extern "C" __global__ void __launch_bounds__(THREADS) join_equals(const Equals job) {
  const i64 run = thread_number();
  if (run >= job.runs.count) return;
  const In value = job.block[job.runs.start[run]];
  constexpr u64 GOLDEN_RATIO = 0x9E3779B97F4A7C15;
  const u64 mixed = value * GOLDEN_RATIO;
  for (u64 slot = __umul64hi((mixed ^ mixed >> 32) * GOLDEN_RATIO, job.slots);;) {
    u32 found = job.table[slot];
    if (!found && !(found = atomicCAS(job.table + slot, 0u, run + 1))) return;
    if (job.block[job.runs.start[found - 1]] == value) return job.forest.unite(run, found - 1);
    if (++slot == job.slots) slot = 0;
  }
}

struct Pieces {
  Runs runs;
  Forest forest;
  const u32* roots;  // How many there are up to each run.
  u32* piece;
  u32* first;
};

extern "C" __global__ void __launch_bounds__(THREADS) number_pieces(const Pieces job) {
  const i64 run = thread_number();
  if (run >= job.runs.count) return;
  const u32 root = job.forest.root(run), piece = job.piece[run] = job.roots[root];
  if (root == run) job.first[piece - 1] = job.runs.start[run];
}

struct Background {
  const In* values;
  In* window;
  i64 size;
};

extern "C" __global__ void __launch_bounds__(THREADS) paint_background(const Background job) {
  const In value = job.values[0];
  const i64 first = i64{blockIdx.x} * BATCH * THREADS + threadIdx.x;
#pragma unroll
  for (int n = 0; n < BATCH; ++n) {
    if (first + n * THREADS < job.size) job.window[first + n * THREADS] = value;
  }
}

struct Painting {
  Runs runs;
  const u32* piece;
  const In* values;
  In* window;
  const i64* spans;  // For each axis: the block's length, and the window's start and length.
  i64 axes;
};

extern "C" __global__ void __launch_bounds__(THREADS) paint_runs(const Painting job) {
  const i64 run = thread_number() / PAINTERS;
  if (run >= job.runs.count) return;
  const i64* span = job.spans + 3 * (job.axes - 1);
  const u32 start = job.runs.start[run], width = span[0];
  const i64 x = start % width - span[1], end = min(x + job.runs.further[run] + 1, span[2]);
  i64 row = 0, stride = span[2];
  for (u32 rest = start / width; span != job.spans;) {
    span -= 3;
    const u32 length = span[0];
    const i64 along = rest % length - span[1];
    if (along < 0 || along >= span[2]) return;
    row += along * stride;
    rest /= length, stride *= span[2];
  }
  const In value = job.values[job.piece[run]];
  for (i64 at = max(x, i64{0}) + threadIdx.x % PAINTERS; at < end; at += PAINTERS) {
    job.window[row + at] = value;
  }
}
