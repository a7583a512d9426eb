// Counts the steps of each object's perimeter. `perimeter.py` has the rule.
#include "runs.cuh"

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
