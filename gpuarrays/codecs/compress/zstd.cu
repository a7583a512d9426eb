// Zstandard (RFC 8878). No block depends on the codes or the offsets of another.
#include "zstd_literals.cuh"

enum Field { LITERALS, OFFSET, MATCH, FIELDS };  // The numbers of a sequence.

__shared__ Fse fses[FIELDS];
__shared__ Note descriptions[FIELDS];

// A symbol stands for a range of numbers, and the number's low bits pick from it.
struct Number {
  u32 value, symbol, bits;

  __device__ static Number of_offset(u32 n) { return {n, u32(log2_of(n)), u32(log2_of(n))}; }

  // Numbers under `plain` are their own symbols, and from four times that on each range doubles.
  __device__ static Number of_length(u32 n, bool is_match) {
    const u32 plain = is_match ? 32 : 16, over = n - plain, top = log2_of(n);
    if (n < plain) return {n, n, 0};
    if (n >= 4 * plain) return {n, top + (is_match ? 36 : 19), top};
    if (over >= 2 * plain) return {n, is_match ? 42u : 24u, top - 1};
    const u32 bits = log2_of(over | 4) - 1;
    return {n, plain + 2 * (bits - 1) + (over >> bits), bits};
  }
};

// The two most recent distances, which have short codes. Zero is one that is not known.
struct Recent {
  u16 first, second;

  __device__ void add(u16 distance) {
    if (distance && distance != first) second = first, first = distance;
  }
};

// This thread's matches, each with the literals before it. A match that goes on in later segments
// takes in its other parts.
struct Sequences {
  Match* matches;
  int count, start, end;  // Where the first one's literals start, and where the last one ends.
  int follower;           // The next thread that has any, or THREADS.
  u32 total, size;
  u32 state;  // That of each field in a byte, at the follower's first sequence.
  PrefixSum bits;

  __device__ void join(const Block& block) {
    __shared__ struct {
      Match first;
      Recent recent;
      int start, end, count, follower;
    } segments[THREADS];
    auto& own = segments[threadIdx.x];
    own = {}, own.count = *block.count, own.follower = THREADS;
#pragma unroll 1
    for (int n = 0; n < own.count; ++n) own.recent.add(block.matches[n].distance);
    if (own.count) own.first = block.matches[0], own.end = block.matches[own.count - 1].end();
    __syncthreads();
    Recent recent = {};
#pragma unroll 1
    for (int n = 0, last = -1, reach = 0; n < THREADS && threadIdx.x == 0; ++n) {
      auto& segment = segments[n];
      if (!segment.count) continue;
      if (segment.first.start == reach && segment.first.distance == recent.first)
        segments[last].end = reach = segment.first.end(), --segment.count;
      const Recent added = segment.recent;
      segment.start = reach, segment.recent = recent;
      recent.add(added.second), recent.add(added.first);
      if (!segment.count) continue;
      if (last >= 0) segments[last].follower = n;
      last = n, reach = segment.end;
    }
    __syncthreads();
    count = own.count, start = own.start, end = own.end, follower = own.follower;
    matches = block.matches + (*block.count - count), recent = own.recent;
#pragma unroll 1
    for (int n = 0, reach = start; n < count; ++n) {
      const Match match = matches[n];
      const bool has_literals = match.start > reach;
      matches[n].offset = match.distance == recent.first && has_literals ? 1
                          : match.distance == recent.second              ? 1 + has_literals
                                                                         : 3 + match.distance;
      recent.add(match.distance), reach = match.end();
    }
  }

  // From the last to the first.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    Match match = count ? matches[count - 1] : Match{};
#pragma unroll 1
    for (int n = count - 1; n >= 0; --n) {
      const Match before = n ? matches[n - 1] : Match{};
      const int length = n + 1 < count ? match.length : end - match.start;
      const Number numbers[] = {Number::of_length(match.start - (n ? before.end() : start), false),
                                Number::of_offset(match.offset),
                                Number::of_length(length - 3, true)};
      visit(numbers, follower == THREADS && n + 1 == count);
      match = before;
    }
  }

  // Calls put(value, count) with their bits, and returns the states at the first.
  template <class Put>
  __device__ u32 encode(Put put) const {
    u32 states[FIELDS];
    for (int f = 0; f < FIELDS; ++f) states[f] = u8(state >> 8 * f) | 1 << fses[f].accuracy;
    for_each([&](const Number* numbers, bool is_last) {
      const auto step = [&](Field f) {
        const u32 symbol = numbers[f].symbol;
        states[f] = is_last ? fses[f].last_state(symbol) : fses[f].before(states[f], symbol, put);
      };
      const auto pick = [&](Field f) {
        put(low_bits(numbers[f].value, numbers[f].bits), numbers[f].bits);
      };
      step(OFFSET), step(MATCH), step(LITERALS), pick(LITERALS), pick(MATCH), pick(OFFSET);
    });
    u32 all = 0;
    for (int f = 0; f < FIELDS; ++f) all |= low_bits(states[f], fses[f].accuracy) << 8 * f;
    return all;
  }

  __device__ u32 header() const { return total < 128 ? 2 : 3; }
  __device__ static u32 state_bits() {
    return fses[0].accuracy + fses[1].accuracy + fses[2].accuracy;
  }

  // Each state depends on all later sequences, but soon forgets them. So a thread starts on a
  // guess, and then again from where its follower ended, until no start changes.
  __device__ explicit Sequences(const Block& block) : size(1), state(0) {
    __shared__ u32 ends[THREADS];
    if (threadIdx.x < Fse::SYMBOLS)
      for (Fse& fse : fses) fse.counts[threadIdx.x] = 0;
    join(block);
    if (!(total = prefix_sum(count).total)) return;
    for_each([](const Number* numbers, bool) {
      for (int f = 0; f < FIELDS; ++f) atomicAdd(&fses[f].counts[numbers[f].symbol], 1u);
    });
    for (Fse& fse : fses) fse.build(Fse::MOST_ACCURACY);
    if (const int f = threadIdx.x; f < FIELDS) fses[f].describe(descriptions[f]);
    u32 own = 0;
    for (bool stale = true; __syncthreads_or(stale);) {
      if (stale) own = 0, ends[threadIdx.x] = encode([&](u32, u32 count) { own += count; });
      __syncthreads();
      stale = follower < THREADS && state != ends[follower];
      if (stale) state = ends[follower];
    }
    bits = prefix_sum(own), bits.before = bits.total - bits.before - own;
    size = header() + (bits.total + state_bits()) / 8 + 1;
    for (const Note& note : descriptions) size += note.bytes();
  }

  __device__ void write(const Block& block, u32 at) const {
    constexpr u32 ALL_DESCRIBED = 0xA8;
    if (!total) return;
    const u32 number = total < 128 ? total : (128 + total / 256) | total % 256 << 8;
    if (threadIdx.x == 0)
      put_bits(block.out, 8 * at, number | ALL_DESCRIBED << 8 * (header() - 1), 8 * header());
    at += header();
    for (const Note& note : descriptions) note.copy(block.out, at), at += note.bytes();
    BitWriter<> writer(block.out, 8 * at + bits.before);
    const u32 states = encode([&](u32 value, u32 count) { writer.put(value, count); });
    if (count && start == 0) {  // The block's first sequence.
      for (int f = FIELDS - 1; f >= 0; --f) writer.put(u8(states >> 8 * f), fses[f].accuracy);
      writer.put(1, 1);
    }
    writer.finish();
  }
};

__device__ inline bool is_one_byte(const Block& block) {
  bool differs = false;
  const u32 word = block.data[0] * 0x01010101u;
#pragma unroll 1
  for (int at = 4 * threadIdx.x; at < block.size && !differs; at += 4 * THREADS)
    differs = (block.word(at) ^ word) << 8 * max(at + 4 - block.size, 0);
  return !__syncthreads_or(differs);
}

extern "C" __global__ void __launch_bounds__(THREADS) encode_zstd(const Job job) {
  enum { PLAIN, REPEATED, COMPRESSED };
  constexpr u32 HEADER = 3;
  const Block block(job);
  u32 kind = REPEATED, size = 1;
  if (!is_one_byte(block)) {
    const Literals literals(block);
    const Sequences sequences(block);
    size = min(literals.size + sequences.size, u32(block.size));
    kind = size < u32(block.size) ? COMPRESSED : PLAIN;
    if (kind == COMPRESSED)
      literals.write(block, HEADER), sequences.write(block, HEADER + literals.size);
  }
  if (kind != COMPRESSED) block.copy(0, size, HEADER);
  __syncthreads();
  if (threadIdx.x) return;
  put_bits(block.out, 0, (kind == COMPRESSED ? size : block.size) << 3 | kind << 1 | block.is_last,
           8 * HEADER);
  *block.length = HEADER + size;
}
