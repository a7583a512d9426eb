// Zstandard (RFC 8878), without dictionaries. All threads decode a block's literals. The states
// of its sequences depend on each other, so the leader follows those, and all threads do the rest.
#include "blosc.cuh"
#include "xxhash.cuh"
#include "zstd_literals.cuh"

enum Field { LITERALS, OFFSET, MATCH, FIELDS };  // The numbers of a sequence.
constexpr u32 LARGEST_BLOCK = 128 << 10;
constexpr int MOST_SEQUENCE_BITS = 31 + 16 + 16 + 9 + 9 + 8;

__device__ constexpr int sequence_words(int count) { return count * MOST_SEQUENCE_BITS / 32 + 2; }
static_assert(sequence_words(SEQUENCES) <= WINDOW_WORDS);

// Where each symbol's range of lengths starts.
__constant__ u32 LITERAL_LENGTHS[] = {0,    1,    2,    3,     4,     5,     6,     7,   8,   9,
                                      10,   11,   12,   13,    14,    15,    16,    18,  20,  22,
                                      24,   28,   32,   40,    48,    64,    128,   256, 512, 1024,
                                      2048, 4096, 8192, 16384, 32768, 65536, 131072};
__constant__ u32 MATCH_LENGTHS[] = {
    3,  4,  5,  6,  7,  8,  9,  10,  11,  12,  13,   14,   15,   16,   17,    18,    19,    20,
    21, 22, 23, 24, 25, 26, 27, 28,  29,  30,  31,   32,   33,   34,   35,    37,    39,    41,
    43, 47, 51, 59, 67, 83, 99, 131, 259, 515, 1027, 2051, 4099, 8195, 16387, 32771, 65539, 131075};
__constant__ Distribution PREDEFINED[FIELDS] = {
    {6, 36, {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1,  1,  2,  2,
             2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1}},
    {5, 29, {1, 1, 1, 1, 1, 1, 2, 2, 2, 1,  1,  1,  1,  1, 1,
             1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1}},
    {6, 53, {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
             1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}}};

__shared__ Distribution distributions[FIELDS];
__shared__ State literal_states[512], offset_states[256], match_states[512];

// The three most recent offsets. For a thread that does not know them yet, each may stand for
// "the n-th of them before my sequences, less so much".
struct Offsets {
  static constexpr u32 UNKNOWN = 1 << 29, LESS = UNKNOWN - 1;
  u32 first = UNKNOWN + LESS, second = 2 * UNKNOWN + LESS, third = 3 * UNKNOWN + LESS;

  __device__ bool are_known() const { return (first | second | third) < UNKNOWN; }

  __device__ u32 resolve(u32 offset) const {
    const u32 n = offset / UNKNOWN;
    return n ? (n == 1 ? first : n == 2 ? second : third) - (~offset & LESS) : offset;
  }

  __device__ Offsets then(Offsets later) const {
    return {resolve(later.first), resolve(later.second), resolve(later.third)};
  }

  // The distance of a sequence's match, which becomes the most recent.
  __device__ u32 use(u32 value, bool has_literals) {
    const u32 repeat = value > 3 ? 4 : value - has_literals, before = first;
    first = repeat == 4   ? min(value - 3, LONGEST + 1)
            : repeat == 3 ? first - 1
            : repeat == 2 ? third
            : repeat      ? second
                          : first;
    if (repeat > 1) third = second;
    if (repeat) second = before;
    return first;
  }
};

// What a block leaves to the next in its frame, beside the tables.
struct History {
  bool has_code = false, has_states = false;
  Offsets offsets = {1, 4, 8};  // Only the last thread's are kept up.
};

// Takes the descriptions of the three codes off the start of `in`.
__device__ inline bool read_states(Bytes& in, bool has_states) {
  enum { USUAL, ONE_SYMBOL, DESCRIBED, AS_BEFORE };
  const u32 modes = in[0];
  const auto mode_of = [&](int field) { return modes >> (6 - 2 * field) & 3; };
  const u32 size = by_leader([&]() -> u32 {
    Bytes rest = in.after(1);
    for (int field = 0; field < FIELDS; ++field) {
      Distribution& distribution = distributions[field];
      const u32 mode = mode_of(field), symbols = field == OFFSET ? 32 : PREDEFINED[field].symbols;
      if (mode == USUAL) distribution = PREDEFINED[field];
      if (mode == DESCRIBED && !distribution.read(rest, symbols, field == OFFSET ? 8 : 9)) return 0;
      if (mode == AS_BEFORE && !has_states) return 0;
      if (mode != ONE_SYMBOL) continue;
      if (rest[0] >= symbols) return 0;
      distribution = {0, int(rest[0] + 1)};
      distribution.counts[rest[0]] = 1;
      rest = rest.after(1);
    }
    return in.size - rest.size;
  });
  if (!size || modes % 4) return false;
  in = in.after(size);
  if (const int field = threadIdx.x; field < FIELDS && mode_of(field) != AS_BEFORE) {
    State* states = field == LITERALS ? literal_states
                    : field == OFFSET ? offset_states
                                      : match_states;
    const u32* lengths = field == LITERALS ? LITERAL_LENGTHS : MATCH_LENGTHS;
    build_states(distributions[field], states, [&](u32 symbol) {
      return field == OFFSET ? symbol : log2_of(lengths[symbol + 1] - lengths[symbol]);
    });
  }
  return true;
}

// The leader's part. In each sequence's place, it notes the three states and where the bits start.
// Returns how many bits the last one took for the next states.
__device__ inline int follow_states(Backwards& bits, u32 (&at)[FIELDS], int count) {
  State sum = {0};
#pragma unroll 2
  for (int n = 0; n < count; ++n) {
    const State literal = literal_states[at[LITERALS]], offset = offset_states[at[OFFSET]];
    const State match = match_states[at[MATCH]];
    sequences[n] = {int(literal.word), int(offset.word), int(match.word), bits.at};
    sum = {literal.word + offset.word + match.word};
    u32 next = peek(bits.at -= sum.all_bits());
    at[OFFSET] = offset.next() + low_bits(next, offset.bits()), next >>= offset.bits();
    at[MATCH] = match.next() + low_bits(next, match.bits()), next >>= match.bits();
    at[LITERALS] = literal.next() + low_bits(next, literal.bits());
  }
  return sum.bits();
}

// All threads turn the leader's notes into sequences, and advance `end` and the `used` literals.
__device__ inline void read_sequences(int count, int& end, int& used, Offsets& offsets) {
  constexpr int EACH = SEQUENCES / THREADS;
  __shared__ u32 changes[THREADS + 1][3];  // What each thread does to the offsets, after the known.
  u32 values[EACH] = {}, runs[EACH] = {}, lengths[EACH] = {}, literals = 0, bytes = 0;
  const int first = EACH * threadIdx.x;
  Offsets own;
#pragma unroll
  for (int k = 0; k < EACH; ++k) {
    if (first + k >= count) continue;
    const Sequence note = sequences[first + k];
    const State literal = {u32(note.match)}, offset = {u32(note.end)}, match = {u32(note.shift)};
    Backwards bits = {note.distance};
    values[k] = (1u << offset.extra()) + bits.take(offset.extra());
    lengths[k] = MATCH_LENGTHS[match.symbol()] + bits.take(match.extra());
    runs[k] = LITERAL_LENGTHS[literal.symbol()] + bits.take(literal.extra());
    own.use(values[k], runs[k]);
    literals += runs[k], bytes += runs[k] + lengths[k];
  }
  const auto note = [](u32* to, Offsets from) {
    to[0] = from.first, to[1] = from.second, to[2] = from.third;
  };
  note(changes[threadIdx.x + 1], own);
  if (threadIdx.x == THREADS - 1) note(changes[0], offsets);
  const PrefixSum all_literals = prefix_sum(literals), all_bytes = prefix_sum(bytes);

  offsets = {};
  for (int n = threadIdx.x; n >= 0 && !offsets.are_known(); --n)
    offsets = Offsets{changes[n][0], changes[n][1], changes[n][2]}.then(offsets);
  int place = end + all_bytes.before, shift = used + all_literals.before - place;
#pragma unroll
  for (int k = 0; k < EACH; ++k) {
    if (first + k >= count) continue;
    const int match = place + runs[k];
    place = match + lengths[k];
    sequences[first + k] = {match, place, shift, offsets.use(values[k], runs[k])};
    shift -= lengths[k];
  }
  end += all_bytes.total, used += all_literals.total;
}

// Writes a compressed block from `written` on, and returns where it ends: at `limit` or before.
__device__ inline int decode_block(Bytes in, u8* out, int written, int limit, History& history) {
  const Bytes literals = read_literals(in, out + limit, limit - written, history.has_code);
  const u32 header = in[0] < 128 ? 1 : in[0] < 255 ? 2 : 3;
  const int total = header == 1   ? in[0]
                    : header == 2 ? (in[0] - 128) << 8 | in[1]
                                  : in.number(1, 2) + 0x7F00;
  if (!literals.data || header > in.size || (!total && in.size > header)) return REFUSED;
  in = in.after(header);
  if (total && !(history.has_states = read_states(in, history.has_states))) return REFUSED;
  int left = total ? bits_in(in) : 0;

  u32 states[FIELDS] = {};  // The leader's alone.
  // The literals that remain make one more sequence.
  for (int first = 0, used = 0; first <= total; first += SEQUENCES) {
    if (left < 0) return REFUSED;
    const int count = min(total - first, SEQUENCES);
    Backwards bits = Backwards::load(sequence_words(count), in, left);
    left = by_leader([&] {
      if (total && !first)
        for (int field = 0; field < FIELDS; ++field)
          states[field] = bits.take(distributions[field].accuracy);
      // The last sequence has no next states, and has to use up the bits.
      const int spare = follow_states(bits, states, count);
      if (first + count < total) return bits.left();
      return bits.left() + spare == 0 ? 0 : REFUSED;
    });
    int end = written;
    read_sequences(count, end, used, history.offsets);
    const int unused = literals.size - used;
    if (left < 0 || unused < 0 || end + unused > limit) return REFUSED;
    if (threadIdx.x == 0 && count < SEQUENCES)
      sequences[count] = {end + unused, end + unused, used - end, 0};
    written = write_sequences(min(count + 1, SEQUENCES), literals.data, out, written);
    if (written == REFUSED) break;
  }
  return written;
}

// Takes a frame off the start of `in`, and counts its blocks off `blocks`.
__device__ inline int decode_frame(Bytes& in, u8* out, int capacity, int& blocks) {
  enum { HAS_CHECKSUM = 4, RESERVED = 8, ONE_SEGMENT = 32 };
  enum { PLAIN, REPEATED, COMPRESSED };
  const u32 flags = in[4], has_window = !(flags & ONE_SEGMENT),
            dictionary_bytes = 1 << flags % 4 >> 1;
  const u32 size_bytes = flags / 64 ? 1 << flags / 64 : !has_window,
            at = 5 + has_window + dictionary_bytes;
  const u64 size = in.number(at, size_bytes) + (size_bytes == 2 ? 256 : 0);
  const u64 reach = has_window ? (8ull + in[5] % 8) << (7 + in[5] / 8) : size;
  if (in.word(0) != 0xFD2FB528 || flags & RESERVED || reach >> 31) return REFUSED;
  if (in.number(at - dictionary_bytes, dictionary_bytes)) return REFUSED;
  in = in.after(at + size_bytes);

  const u32 largest = min(u32(reach), LARGEST_BLOCK);
  History history;
  int written = 0;
  for (bool is_last = false; !is_last;) {
    const u32 header = in.number(0, 3), kind = header / 2 % 4, count = header / 8;
    const u32 stored = kind == REPEATED ? 1 : count;
    if (--blocks < 0 || kind > COMPRESSED || count > largest || 3 + stored > in.size)
      return REFUSED;
    const Bytes block = in.after(3).first(stored);
    in = in.after(3 + stored), is_last = header % 2;
    if (kind == COMPRESSED) {
      written = decode_block(block, out, written, min(capacity, int(written + largest)), history);
      if (written == REFUSED) return REFUSED;
      continue;
    }
    if (written + int(count) > capacity) return REFUSED;
    fill(out + written, count, [&](int n) { return block.data[kind == PLAIN ? n : 0]; });
    written += count;
  }
  if (size_bytes && size != u64(written)) return REFUSED;
  if (!(flags & HAS_CHECKSUM)) return written;
  const bool holds = in.size >= 4 && u32(xxh64_of({out, u32(written)})) == in.word(0);
  in = in.after(4);
  return holds ? written : REFUSED;
}

__device__ inline int unzstd(Bytes in, u8* out, int capacity) {
  int written = 0, blocks = most_blocks(capacity);
  while (in.size) {
    if (const bool is_skipped = in.word(0) >> 4 == 0x184D2A5; is_skipped) {
      if (--blocks < 0 || 8ull + in.word(4) > in.size) return REFUSED;
      in = in.after(8 + in.word(4));
      continue;
    }
    const int count = decode_frame(in, out + written, capacity - written, blocks);
    if (count == REFUSED) return REFUSED;
    written += count;
  }
  return written;
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) decode_zstd(const Job job) {
  decode_stream(job, unzstd);
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) decode_blosc_zstd(const Job job) {
  decode_blosc(job, BLOSC_ZSTD, unzstd);
}
