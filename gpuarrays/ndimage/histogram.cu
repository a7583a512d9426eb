// Any rank in a window of any shape. A thread slides its window along a strip, and keeps a
// histogram of 256 bins by counting only the values that leave and enter. A block takes a tile at a
// time.
//
// A byte is its own bin. Wider values are first sorted within the tile and its margin, and cut into
// bins of equal size. The histogram then gives a bin, and the result is looked for among its cells.
#include "../runtime/numbers.cuh"

constexpr bool SORTS = sizeof(In) > 1;
constexpr int BINS = 256;
constexpr int COUNTERS = BINS * WARP;
constexpr int FIRST_BITS = 13, LATER_BITS = 6;  // Of the sort's digits.
static_assert(COUNTERS == 1 << FIRST_BITS && COUNTERS == THREADS << LATER_BITS);
constexpr int BATCH = 5;  // So many runs' loads are in flight together.

struct Axis {
  i64 count, step, last;
};

// Evenly spaced places in a flat array. Along each axis, none lies beyond `last`.
struct Grid {
  const Axis* axes;  // The last comes first.
  i64 ndim, size;

  __device__ i64 operator[](u32 index) const {
    i64 place = 0;
#pragma unroll 1
    for (int n = 0; n < ndim; ++n) {
      const u32 count = static_cast<u32>(axes[n].count);
      place += min(index % count * axes[n].step, axes[n].last), index /= count;
    }
    return place;
  }
};

struct alignas(2 * sizeof(Key<In>)) Item {
  Key<In> key;
  u32 cell;
};

struct alignas(16) Run {
  i64 leaves, enters;
};

// "Cells" are the values of a tile and its margin: in the image for bytes, and else numbered.
struct Job {
  const In* in;
  In* out;  // Laid out as the input, with each result at the first corner of its window.
  Grid tiles, cells, strips;  // In the image.
  Grid strips_in_cells;
  const Run* runs;  // In cells.
  i64 run_count;
  i64 length, step, step_in_cells;  // Of a strip.
  i64 rank;
  i64 counter_size;      // In bytes. The smaller it is, the more threads have room for a histogram.
  u32* next_tile;        // Starts at 0.
  i64 bin_size;          // A multiple of 4.
  const u32* is_member;  // A bit for each distance in cells from a window's corner.
  Item* items;           // For each block, two lists that fill the bins.
  u8* bins;              // For each block, the bin of each cell.
};

__shared__ u32 counters[COUNTERS + THREADS];

// The gaps keep threads that each add up a stretch of counters in different banks.
__device__ inline u32& counter(u32 n) { return counters[n + (n >> LATER_BITS)]; }

__device__ inline void clear_counters() {
  __syncthreads();
  for (int n = threadIdx.x; n < COUNTERS + THREADS; n += THREADS) counters[n] = 0;
  __syncthreads();
}

// Replaces each counter by the sum of those before it.
__device__ inline void accumulate_counters() {
  constexpr int STRETCH = COUNTERS / THREADS;
  u32* own = &counter(threadIdx.x * STRETCH);
  u32 sum = 0;
  __syncthreads();
  for (int n = 0; n < STRETCH; ++n) sum += own[n];
  own[STRETCH] = sum, sum = 0;
  __syncthreads();
  for (u32 n = 0; n < threadIdx.x; ++n) sum += counters[n * (STRETCH + 1) + STRETCH];
  for (int n = 0; n < STRETCH; ++n) {
    const u32 count = own[n];
    own[n] = sum, sum += count;
  }
  __syncthreads();
}

// A radix sort of the bits in which keys differ. It fills `bins`, and returns the cells in order.
// Only the first pass may shuffle ties, so in the others each thread counts and moves one stretch
// of the items. The stretches are interleaved, so that a warp reads them together.
__device__ inline const u32* sort(const Job& job, const In* tile, Item* from, u8* bins) {
  const u32 bin_size = static_cast<u32>(job.bin_size), size = bin_size * BINS;
  const u32 stretch = size / THREADS;
  Item* to = from + size;
  Key<In> differences = 0;
#pragma unroll 4
  for (u32 cell = threadIdx.x; cell < size; cell += THREADS) {
    const Key<In> key = key_of(tile[job.cells[cell]]);  // The spare cells are in no window.
    from[cell] = {key, cell}, differences |= key ^ key_of(*tile);
  }
  int shift = 0, end = 8 * sizeof(In);
  while (end > FIRST_BITS && !__syncthreads_or(differences >> (end - 1) != 0)) --end;
  for (bool is_first = true;; is_first = false) {
    const auto counter_of = [&](Key<In> key) {
      const u32 digits = static_cast<u32>(key >> shift);
      return &counter((is_first ? digits : digits * THREADS + threadIdx.x) % COUNTERS);
    };
    const int next = shift + (is_first ? FIRST_BITS : LATER_BITS);
    const auto for_each_item = [&](auto visit) {
      for (u32 n = threadIdx.x; n < size; n += 8 * THREADS) {
        Item batch[8];
        for (int j = 0; j < 8; ++j) batch[j] = from[n + j * THREADS];
        for (const Item item : batch) visit(item, atomicAdd(counter_of(item.key), 1u));
      }
    };
    clear_counters();
    for_each_item([](Item, u32) {});
    accumulate_counters();
    if (next >= end) {
      u32* order = reinterpret_cast<u32*>(to);
      for_each_item(
          [&](Item item, u32 n) { order[n] = item.cell, bins[item.cell] = n / bin_size; });
      return order;
    }
    for_each_item([&](Item item, u32 n) { to[n % stretch * THREADS + n / stretch] = item; });
    Item* const spent = from;
    from = to, to = spent, shift = next;
  }
}

// The cell that has a rank among those of a bin that lie in a window.
__device__ inline u32 look_for(const Job& job, const u32* bin, u32 corner, int rank) {
  const u32 outside = static_cast<u32>(job.cells.size);
  u32 found = 0;
  for (const uint4* next = reinterpret_cast<const uint4*>(bin); rank >= 0; ++next) {
    const uint4 four = *next;
    const u32 cells[] = {four.x, four.y, four.z, four.w};
    for (const u32 cell : cells) {
      const u32 distance = min(cell - corner, outside);
      rank -= __ldg(job.is_member + distance / 32) >> distance % 32 & 1;
      found += rank >= 0;
    }
  }
  return bin[found];
}

// Calls emit(step, bin, rank within the bin) for each place of a window along its strip.
template <class Count, class Cell, class Emit>
__device__ inline void slide(const Job& job, const Cell* window, Emit emit) {
  // Each thread of a warp keeps to a bank of its own.
  constexpr int SHARES = 4 / sizeof(Count);
  Count* own = reinterpret_cast<Count*>(counters + threadIdx.x % WARP) + threadIdx.x / WARP;
  const auto count = [&](int bin) -> Count& { return own[bin * WARP * SHARES]; };
  const int runs = static_cast<int>(job.run_count), rank = static_cast<int>(job.rank);
  for (int k = 0; k < runs; ++k) {
    const Run run = job.runs[k];
#pragma unroll 4
    for (i64 at = run.leaves; at < run.enters; at += job.step_in_cells) ++count(key_of(window[at]));
  }
  int bin = 0, below = 0;
  for (int step = 0;; window += job.step_in_cells) {
    while (below > rank) below -= count(--bin);
    while (below + static_cast<int>(count(bin)) <= rank) below += count(bin++);
    emit(step, bin, rank - below);
    if (++step == job.length) return;
    for (int k = 0; k < runs; k += BATCH) {
      int leaving[BATCH], entering[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Run run = job.runs[min(k + j, runs - 1)];
        leaving[j] = key_of(window[run.leaves]), entering[j] = key_of(window[run.enters]);
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        if (k + j >= runs || leaving[j] == entering[j]) continue;
        const Count fewer = count(leaving[j]) - 1, more = count(entering[j]) + 1;
        count(leaving[j]) = fewer, count(entering[j]) = more;
        below += (entering[j] < bin) - (leaving[j] < bin);
      }
    }
  }
}

template <class... Arguments>
__device__ inline void slide_with_counters(const Job& job, Arguments... arguments) {
  if (threadIdx.x >= job.strips.size) return;
  if (job.counter_size == 1) slide<u8>(job, arguments...);
  else if (job.counter_size == 2) slide<u16>(job, arguments...);
  else slide<u32>(job, arguments...);
}

extern "C" __global__ void __launch_bounds__(THREADS) slide_histograms(const Job job) {
  const i64 scratch = job.bin_size * BINS * blockIdx.x;
  __shared__ u32 tile;
  for (;;) {
    if (threadIdx.x == 0) tile = atomicAdd(job.next_tile, 1u);
    __syncthreads();
    if (tile >= job.tiles.size) return;
    const i64 origin = job.tiles[tile], corner = job.strips_in_cells[threadIdx.x];
    const In* in = job.in + origin;
    In* out = job.out + origin + job.strips[threadIdx.x];
    const u32* order = SORTS ? sort(job, in, job.items + 2 * scratch, job.bins + scratch) : nullptr;
    clear_counters();
    if constexpr (SORTS) {
      slide_with_counters(job, job.bins + scratch + corner, [&](int step, int bin, int rank) {
        const u32 moved = static_cast<u32>(corner + step * job.step_in_cells);
        out[step * job.step] =
            in[job.cells[look_for(job, order + bin * job.bin_size, moved, rank)]];
      });
    } else {
      slide_with_counters(job, in + corner, [&](int step, int bin, int) {
        out[step * job.step] = value_of<In>(bin);
      });
    }
  }
}
