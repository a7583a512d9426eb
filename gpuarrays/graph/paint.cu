// Fills runs of a flat array, each with its value. A warp takes each run.
#include "../runtime/kernel.cuh"

struct Job {
  In* out;
  const i64* runs;  // (count, 2): where each starts and stops.
  const In* values;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(THREADS) paint(const Job job) {
  const i64 run = i64{blockIdx.x} * WARPS + threadIdx.x / WARP;
  if (run >= job.count) return;
  const i64 stop = job.runs[2 * run + 1];
  const In value = job.values[run];
  for (i64 at = job.runs[2 * run] + threadIdx.x % WARP; at < stop; at += WARP) job.out[at] = value;
}
