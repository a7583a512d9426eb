// Stage 3: finds where each 8x8 block starts in its scan, and its DC value. One thread block for
// each tile. This stage proves that the scan holds exactly the frame's blocks.
//
// Restart intervals are walked side by side. A scan without them is cut into equal spans, and each
// thread guesses that a block starts a little before its span does. A walk from a wrong guess soon
// falls into step with the true codes (Weissenberger and Schmidt, arXiv:2111.09219), so it still
// ends where the next span's first block starts. Threads walk again from where their neighbours
// ended until nothing moves. The first thread never guessed, so by then every walk is the true one.
#include "strides.cuh"
#include "../prefix_sum.cuh"

constexpr u32 SHORTEST_SPAN = 256;  // In bits. A shorter one seldom falls into step.
constexpr u32 RUN_UP = 256;         // In bits. Most walks are in step after so many.
constexpr u32 NO_LIMIT = ~0u;

struct Cursor {
  u32 bit;
  int slot;  // The block's position in its MCU.

  __device__ bool operator!=(const Cursor& other) const {
    return bit != other.bit || slot != other.slot;
  }
};

struct Walk {
  Cursor end;
  u32 blocks;
  u32 dc[MAX_COMPONENTS];  // The sums of the DC differences. Only a recording walk has them.
  bool bad_code;
};

// DC and AC for each coding in turn.
__shared__ HuffmanTable tables[2 * MAX_COMPONENTS];
__shared__ Strides strides[2 * MAX_COMPONENTS];

struct Scan {
  const u32* words;
  u32 bits;
  int codings;
  int first_component_blocks;
  int slots;

  __device__ int dc_table(int slot) const {
    return 2 * min(component_at(slot, first_component_blocks), codings - 1);
  }

  // Walks the blocks that start before `stop`, `most` at the most. The loop takes one stride a
  // turn, not one block, so that the threads of a warp stay together.
  template <bool RECORD>
  __device__ Walk walk(Cursor from, u32 stop, u32 most, BlockStart* starts) const {
    Walk walk = {};
    BitReader reader(words, bits, from.bit);
    int slot = from.slot, table = dc_table(slot), coefficient = 0;
    for (bool more = from.bit < stop && most; more;) {
      const u32 ahead = reader.peek();
      if (RECORD && coefficient == 0) {
        const Code code = tables[table].decode(ahead);
        const int component = component_at(slot, first_component_blocks);
        u32 dc = 0;
#pragma unroll
        for (int c = 0; c < MAX_COMPONENTS; ++c)
          if (c == component) dc = walk.dc[c] += code.value(ahead);
        starts[walk.blocks] = {reader.position() + code.total_bits(), dc};
      }

      Stride stride = strides[table][ahead >> (32 - FAST_BITS)];
      if (coefficient + stride.coefficients() >= BLOCK_SIZE) {
        const Code code = tables[table].decode(ahead);
        const int coefficients = code.zeros_before() + 1, left = BLOCK_SIZE - coefficient;
        const bool ends = coefficients >= left || (coefficient && code.ends_block());
        walk.bad_code |= code.length() == NO_CODE || (code.size() && coefficients > left);
        stride = Stride::of(code.total_bits(), coefficients, ends);
      }
      reader.skip(stride.bits());
      coefficient += stride.coefficients();
      table |= 1;

      if (stride.ends_block()) {
        slot = slot + 1 == slots ? 0 : slot + 1;
        table = dc_table(slot);
        coefficient = 0;
        ++walk.blocks;
        more = reader.position() < stop && (!RECORD || walk.blocks < most);
      }
    }
    walk.end = {reader.position(), slot};
    return walk;
  }
};

// Judges the walk that should have used up the data before `stop` on its `blocks` blocks.
__device__ void check_ending(const Job& job, const Walk& walk, u32 blocks, u32 stop) {
  if (walk.blocks < blocks || walk.end.bit > stop)
    job.fail(TRUNCATED);
  else if (stop - walk.end.bit >= 8)
    job.fail(SPARE_DATA);
}

__device__ void index_intervals(const Job& job, const Frame& frame, const Scan& scan) {
  const u32* restart_bits = job.restart_bits();
  const int intervals = frame.intervals();
  const u32 per_interval = frame.restart_interval * scan.slots;
  for (int i = threadIdx.x; i < intervals; i += THREADS) {
    const u32 start = i ? restart_bits[i - 1] : 0;
    const u32 stop = i + 1 < intervals ? restart_bits[i] : scan.bits;
    const u32 first = i * per_interval, blocks = min(per_interval, frame.blocks() - first);
    const Walk walk = scan.walk<true>({start, 0}, stop, blocks, job.block_starts() + first);
    if (walk.bad_code) job.fail(BAD_CODE);
    check_ending(job, walk, blocks, stop);
  }
}

// Moves `start` to the first block that starts in this thread's span, and counts those that do.
__device__ u32 synchronise(const Scan& scan, Cursor& start, u32 stop) {
  __shared__ Cursor ends[THREADS];
  const bool guessed = threadIdx.x > 0 && start.bit < scan.bits;
  if (guessed) {
    const Cursor earlier = {start.bit - min(start.bit, RUN_UP), 0};
    start = scan.walk<false>(earlier, start.bit, NO_LIMIT, nullptr).end;
  }
  u32 blocks = 0;
  bool moved = true;
  do {
    if (moved) {
      const Walk walk = scan.walk<false>(start, stop, NO_LIMIT, nullptr);
      ends[threadIdx.x] = walk.end;
      blocks = walk.blocks;
    }
    __syncthreads();
    moved = guessed && ends[threadIdx.x - 1] != start;
    if (moved) start = ends[threadIdx.x - 1];
  } while (__syncthreads_or(moved));
  return blocks;
}

__device__ void index_spans(const Job& job, const Frame& frame, const Scan& scan) {
  const u32 span = max(SHORTEST_SPAN, (scan.bits + THREADS - 1) / THREADS);
  Cursor start = {threadIdx.x * span, 0};
  const u32 stop = min(start.bit + span, scan.bits);

  // Where all components use the same codes, nothing would ever correct a wrong slot.
  Scan blind = scan;
  if (frame.codings == 1) blind.slots = 1;
  const u32 counted = synchronise(blind, start, stop);

  const PrefixSum sum = prefix_sum(counted);
  const u32 first = min(sum.before, frame.blocks());
  const u32 blocks = min(counted, frame.blocks() - first);
  start.slot = first % scan.slots;
  BlockStart* starts = job.block_starts() + first;
  const Walk walk = scan.walk<true>(start, stop, blocks, starts);
  if (walk.bad_code) job.fail(BAD_CODE);
  if (sum.total < frame.blocks()) job.fail(TRUNCATED);
  if (blocks && first + blocks == frame.blocks()) check_ending(job, walk, blocks, scan.bits);

  // Each walk predicted its DC values from zero, not from the walks before it.
  const u32 dc[] = {prefix_sum(walk.dc[0]).before, prefix_sum(walk.dc[1]).before,
                    prefix_sum(walk.dc[2]).before};
  for (u32 i = 0, slot = start.slot; i < blocks; ++i) {
    const int component = component_at(slot, scan.first_component_blocks);
    starts[i].dc += component == 0 ? dc[0] : component == 1 ? dc[1] : dc[2];
    if (int(++slot) == scan.slots) slot = 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) index_blocks(const Job job) {
  if (job.has_failed()) return;
  const Frame& frame = job.frames[blockIdx.x];
  build_tables(tables, 2 * frame.codings, [&](int i) {
    return i % 2 ? frame.component[i / 2].ac : frame.component[i / 2].dc;
  });
  build_strides(strides, tables, 2 * frame.codings);
  const Scan scan = {frame.scan, frame.bits, frame.codings, frame.h * frame.v,
                     frame.blocks_per_mcu()};
  if (frame.intervals() > 1)
    index_intervals(job, frame, scan);
  else
    index_spans(job, frame, scan);
}
