// Counts each channel's values by bin.
#include "channels.cuh"

constexpr int SLOTS = 2048;
constexpr u32 NONE = ~0u;

// Most of a slide falls in a few bins, where additions in global memory would queue. So the first
// bin to ask for a slot of shared memory is counted there, and only the others go straight out.
template <class BinOf>
__device__ inline void count(const Values& values, u64* counts, BinOf bin_of) {
  __shared__ u32 owners[SLOTS], tallies[SLOTS];
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS)
    owners[slot] = NONE, tallies[slot] = 0;
  __syncthreads();
  values.for_each([&](In value) {
    const u32 bin = bin_of(value), slot = bin % SLOTS;
    if (bin == NONE) return;
    u32 owner = static_cast<volatile u32*>(owners)[slot];
    if (owner == NONE) owner = atomicCAS(owners + slot, NONE, bin);
    if (owner == NONE || owner == bin) atomicAdd(tallies + slot, 1u);
    else atomicAdd(counts + bin, u64{1});
  });
  __syncthreads();
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS)
    if (tallies[slot]) atomicAdd(counts + owners[slot], u64{tallies[slot]});
}

// The last of `length` sorted items that is not above `value`, or else the first.
template <class T>
__device__ inline u32 find(const T* items, u32 length, T value) {
  u32 at = 0;
  for (; length > 1; length -= length / 2)
    if (items[at + length / 2] <= value) at += length / 2;
  return at;
}

struct EdgesJob {
  Values values;
  u64* counts;          // (channels, bins)
  const double* edges;  // (channels, bins + 1)
  i64 bins;
};

// As NumPy: a bin holds its lower edge, and the last bin its upper edge too.
extern "C" __global__ void __launch_bounds__(THREADS) count_between_edges(const EdgesJob job) {
  const double* edges = job.edges + blockIdx.y * (job.bins + 1);
  const double first = edges[0], last = edges[job.bins];
  count(job.values, job.counts + blockIdx.y * job.bins, [&](double value) {
    return value >= first && value <= last ? find(edges, job.bins, value) : NONE;
  });
}

struct DigitsJob {
  Values values;
  u64* counts;          // (channels, prefixes, 2 ^ bits)
  const u64* prefixes;  // (channels, prefixes), sorted.
  i64 prefix_count;
  i64 shift, bits;      // A key is a prefix, a digit of `bits`, and `shift` bits more.
};

extern "C" __global__ void __launch_bounds__(THREADS) count_digits(const DigitsJob job) {
  const u64* prefixes = job.prefixes + blockIdx.y * job.prefix_count;
  const int shift = job.shift, bits = job.bits;
  u64* counts = job.counts + (blockIdx.y * job.prefix_count << bits);
  count(job.values, counts, [&](In value) -> u32 {
    if (bits == 8 * sizeof(In)) return key_of(value);
    const Key<In> key = key_of(value) >> shift;
    const u64 prefix = key >> bits;
    const u32 at = find(prefixes, job.prefix_count, prefix);
    return prefixes[at] == prefix ? at << bits | (key & ((1u << bits) - 1)) : NONE;
  });
}
