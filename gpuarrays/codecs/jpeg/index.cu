// Stage 3: finds where each 8x8 block starts in its scan, and its DC value. One thread block for
// each tile. This stage proves that the scan holds exactly the frame's blocks.
//
// Restart intervals are walked side by side. A scan without them is cut into equal spans, and each
// thread guesses that a block starts where its span does. A walk from a wrong guess soon falls
// into step with the true codes (Weissenberger and Schmidt, arXiv:2111.09219), so it still ends
// where the next span's first block starts. Threads walk again from where their neighbours ended
// until nothing moves. The first thread never guessed, so by then every walk is the true one.
#include "huffman.cuh"
#include "../prefix_sum.cuh"

constexpr u32 SHORTEST_SPAN = 256;  // In bits. A shorter one seldom falls into step.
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
  bool bad_code;           // Likewise.
};

struct Scan {
  const u32* words;
  u32 bits;
  const HuffmanTable* tables;  // DC and AC for each component in turn.
  int first_component_blocks;
  int slots;

  // Walks the blocks that start before `stop`, `most` at the most. The loop takes one code a turn,
  // not one block, so that the threads of a warp stay together.
  template <bool RECORD>
  __device__ Walk walk(Cursor from, u32 stop, u32 most, BlockStart* starts) const {
    Walk walk = {};
    BitReader reader(words, bits, from.bit);
    int slot = from.slot, coefficient = 0;
    while (coefficient || (reader.position() < stop && walk.blocks < most)) {
      const int component = component_at(slot, first_component_blocks);
      const bool is_dc = coefficient == 0;
      const u32 ahead = reader.peek();
      const Code code = tables[2 * component + !is_dc].decode(ahead);
      reader.skip(code.total_bits());
      coefficient += !is_dc && code.ends_block() ? BLOCK_SIZE : code.zeros_before() + 1;
      if (RECORD) {
        walk.bad_code |= code.length() == NO_CODE || (code.size() && coefficient > BLOCK_SIZE);
        if (is_dc) {
          u32 dc = 0;
#pragma unroll
          for (int c = 0; c < MAX_COMPONENTS; ++c)
            if (c == component) dc = walk.dc[c] += code.value(ahead);
          starts[walk.blocks] = {reader.position(), dc};
        }
      }
      if (coefficient >= BLOCK_SIZE) {
        coefficient = 0;
        slot = slot + 1 == slots ? 0 : slot + 1;
        ++walk.blocks;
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

__device__ bool shares_tables(const Frame& frame) {
  const Component* component = frame.component;
  for (int c = 1; c < frame.components; ++c)
    if (component[c].dc != component[0].dc || component[c].ac != component[0].ac) return false;
  return true;
}

// Moves `start` to the first block that starts in this thread's span, and counts those that do.
__device__ u32 synchronise(const Scan& scan, Cursor& start, u32 stop) {
  __shared__ Cursor ends[THREADS];
  const bool guessed = threadIdx.x > 0 && start.bit < scan.bits;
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
  if (shares_tables(frame)) blind.slots = 1;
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
  __shared__ HuffmanTable tables[2 * MAX_COMPONENTS];
  if (job.has_failed()) return;
  const Frame& frame = job.frames[blockIdx.x];
  build_tables(tables, 2 * frame.components, [&](int i) {
    return i % 2 ? frame.component[i / 2].ac : frame.component[i / 2].dc;
  });
  const Scan scan = {job.scan(), frame.bits, tables, frame.h * frame.v, frame.blocks_per_mcu()};
  if (frame.intervals() > 1)
    index_intervals(job, frame, scan);
  else
    index_spans(job, frame, scan);
}
