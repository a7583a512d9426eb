// Finds the runs of equal labels in a block, and adds up the shapes of its objects from them.
#include "runs.cuh"

constexpr int BITS = 32;
// Runs are cut at multiples of this, which bounds the work of a thread.
constexpr u32 LONGEST = 256;

struct Marks {
  const In* labels;
  i64 size, width;
  u32 *changes, *starts;  // A bit for each pixel. A change to the background starts no run.
  u32* counts;            // Of the starts in each word, or for `list`, up to its end.
  In* label;
  u32 *start, *length;
};

extern "C" __global__ void __launch_bounds__(THREADS) mark(const Marks job) {
  __shared__ u32 changes[THREADS], starts[THREADS];
  changes[threadIdx.x] = starts[threadIdx.x] = 0;
  __syncthreads();
  const u32 width = static_cast<u32>(job.width), size = static_cast<u32>(job.size);
  const u32 first = blockIdx.x * THREADS * BITS + threadIdx.x, step = THREADS % width;
  u32 x = first % width, changed = 0, labelled = 0;
#pragma unroll 8
  for (u32 n = 0; n < BITS; ++n) {
    const u32 at = first + n * THREADS;
    const In own = at < size ? job.labels[at] : 0;
    const In before = at - 1 < size ? job.labels[at - 1] : 0;
    changed |= u32{own != before || (own != 0 && (x == 0 || at % LONGEST == 0))} << n;
    labelled |= u32{own != 0} << n;
    x += step;
    x -= x >= width ? width : 0;
  }
  for (; changed; changed &= changed - 1) {
    const int n = __ffsll(changed) - 1, word = n * WARPS + threadIdx.x / BITS;
    atomicOr(changes + word, 1u << threadIdx.x % BITS);
    if (labelled >> n & 1) atomicOr(starts + word, 1u << threadIdx.x % BITS);
  }
  __syncthreads();
  job.changes[thread_number()] = changes[threadIdx.x];
  job.starts[thread_number()] = starts[threadIdx.x];
  job.counts[thread_number()] = __popc(starts[threadIdx.x]);
}

// The marks reach beyond the last pixel, so a change follows every start.
extern "C" __global__ void __launch_bounds__(THREADS) list(const Marks job) {
  const u32 word = static_cast<u32>(thread_number());
  u32 starts = job.starts[word];
  for (u32 n = job.counts[word] - __popc(starts); starts; starts &= starts - 1, ++n) {
    const u32 bit = __ffsll(starts) - 1, start = word * BITS + bit;
    u32 last = word, later = job.changes[word] & ~1u << bit;
    while (!later) later = job.changes[++last];
    job.label[n] = job.labels[start];
    job.start[n] = start;
    job.length[n] = last * BITS + __ffsll(later) - 1 - start;
  }
}

// The sums of 1, x, xx, y, xy, yy, z, xz, yz and zz; and two sides of the box for x, y and z.
constexpr int MOMENTS = 10, SIDES = 6;

struct Moments {
  Runs runs;
  u64* sums;  // (MOMENTS, rows)
  int* box;   // (SIDES, rows): the greatest of minus the first index, and of one past the last.
};

extern "C" __global__ void __launch_bounds__(THREADS) moments(const Moments job) {
  i64 n = thread_number() * BATCH;
  for (const i64 end = min(n + BATCH, job.runs.count); n < end;) {
    const u32 row = job.runs.row[n];
    u64 sums[MOMENTS] = {};
    int box[SIDES] = {-(1 << 30), 0, -(1 << 30), 0, -(1 << 30), 0};
    for (; n < end && job.runs.row[n] == row; ++n) {
      const Run run = job.runs[n];
      const u32 k = run.length, steps = k * (k - 1) / 2;
      const u64 y = run.y, z = run.z, x = u64{run.x} * k + steps;
      const u64 xx = run.x * (x + steps) + steps * (2 * k - 1) / 3;
      const u64 own[] = {k, x, xx, y * k, x * y, y * y * k, z * k, x * z, y * z * k, z * z * k};
      const u32 sides[] = {0 - run.x, run.x + k, 0 - run.y, run.y + 1, 0 - run.z, run.z + 1};
      for (int j = 0; j < MOMENTS; ++j) sums[j] += own[j];
      for (int j = 0; j < SIDES; ++j) box[j] = max(box[j], static_cast<int>(sides[j]));
    }
    for (int j = 0; j < MOMENTS; ++j)
      if (sums[j]) atomicAdd(job.sums + j * job.runs.rows + row, sums[j]);
    for (int j = 0; j < SIDES; ++j) atomicMax(job.box + j * job.runs.rows + row, box[j]);
  }
}

constexpr int LANES = 8;  // The threads that share a run.

struct Steps {
  Runs runs;
  const In* labels;  // The plane in which the runs lie, with all that is known around them.
  i64 height, width, down, across;
  i64 y, x;                      // Where the runs' own block starts in it.
  i64 top, bottom, left, right;  // The pixels to count.
  const u8* kinds;               // `KINDS` in perimeter.py.
  u64* counts;                   // (3, rows)
};

extern "C" __global__ void __launch_bounds__(THREADS) steps(const Steps job) {
  const i64 n = thread_number() / LANES;
  if (n >= job.runs.count) return;
  const Run run = job.runs[n];
  const int y = static_cast<int>(job.y + run.y), first = static_cast<int>(job.x + run.x);
  if (y < job.top || y >= job.bottom) return;
  const In* line = job.labels + y * job.down;
  const In label = line[first * job.across];
  const u32 height = static_cast<u32>(job.height), width = static_cast<u32>(job.width);
  const int last = first + run.length - 1;
  for (int x = first + threadIdx.x % LANES; x <= last; x += LANES) {
    const auto is_own = [&](int dy, int dx) -> u32 {
      return u32(y + dy) < height && u32(x + dx) < width &&
             line[dy * job.down + (x + dx) * job.across] == label;
    };
    const bool is_inner = is_own(-1, 0) & is_own(1, 0) && x != first && x != last;
    if (is_inner || x < job.left || x >= job.right) continue;
    u32 own = 0;  // The 5 x 5 pixels around this one, row by row. The corners do not matter.
#pragma unroll
    for (int j = 1; j < 24; ++j)
      if (j != 4 && j != 20) own |= is_own(j / 5 - 2, j % 5 - 2) << j;
    const u32 border = own & ~(own << 1 & own >> 1 & own << 5 & own >> 5);
    constexpr u32 MIDDLE = 1 << 12, BESIDE = 1 << 7 | 1 << 11 | 1 << 13 | 1 << 17;
    constexpr u32 DIAGONAL = 1 << 6 | 1 << 8 | 1 << 16 | 1 << 18;
    const u32 kind = job.kinds[5 * __popc(border & DIAGONAL) + __popc(border & BESIDE)];
    if (border & MIDDLE && kind)
      atomicAdd(job.counts + (kind - 1) * job.runs.rows + job.runs.row[n], u64{1});
  }
}
