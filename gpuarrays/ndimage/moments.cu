// Adds up the moments and the box of each object from its runs.
#include "runs.cuh"

// The sums of 1, x, xx, y, xy, yy, z, xz, yz and zz; and two sides of the box for x, y and z.
constexpr int MOMENTS = 10, SIDES = 6;

struct Moments {
  Runs runs;
  u64* sums;  // (MOMENTS, rows)
  int* box;   // (SIDES, rows): the greatest of minus the first index, and of the last.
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
      const u32 sides[] = {0 - run.x, run.x + k - 1, 0 - run.y, run.y, 0 - run.z, run.z};
      for (int j = 0; j < MOMENTS; ++j) sums[j] += own[j];
      for (int j = 0; j < SIDES; ++j) box[j] = max(box[j], static_cast<int>(sides[j]));
    }
    for (int j = 0; j < MOMENTS; ++j)
      if (sums[j]) atomicAdd(job.sums + j * job.runs.rows + row, sums[j]);
    for (int j = 0; j < SIDES; ++j) atomicMax(job.box + j * job.runs.rows + row, box[j]);
  }
}
