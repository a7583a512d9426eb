// Deflate (RFC 1951), in the wrappers of zlib (RFC 1950) and gzip (RFC 1952).
#include "../checksums.cuh"
#include "../prefix_sum.cuh"
#include "blosc.cuh"
#include "huffman.cuh"

constexpr u32 END_OF_BLOCK = 256, LONGEST_MATCH = 285, MOST_DISTANCES = 30;
constexpr int HEADER_WORDS = 144;  // The longest header of a block, and then some.

constexpr u32 LITERAL_BITS = 11, DISTANCE_BITS = 9, LENGTH_BITS = 7;  // Of the tables.

// A table's entry for a literal, a length or a distance. All are read by the same instructions.
// It holds the bits to pass, those of the code alone, a value to which the others are added, and
// a flag.
constexpr u32 BITS = 31, CODE_SHIFT = 6, VALUE_SHIFT = 15;
constexpr u32 IS_LITERAL = 1 << 5, IS_LENGTH = 1 << 14, IS_END = 1 << 30, IS_BAD = 1u << 31;

__shared__ Code codes[2];  // Literals and lengths, then distances.
__shared__ u32 table[(1 << LITERAL_BITS) + (1 << DISTANCE_BITS)];

// Symbols of lengths and distances stand for ranges, which double in size every four or two.
__device__ inline u32 entry_of(Code::Found found, bool is_distance) {
  const u32 n = is_distance ? found.symbol : found.symbol - END_OF_BLOCK - 1, bits = found.length;
  const auto entry = [&](u32 flag, u32 value, u32 extra) {
    return value << VALUE_SHIFT | bits << CODE_SHIFT | flag | (bits + extra);
  };
  const auto range = [&](u32 flag, u32 least, u32 steps) {
    const u32 extra = max(n >> steps, 1u) - 1;
    return entry(flag, least + ((n - (extra << steps)) << extra), extra);
  };
  if (found.symbol > (is_distance ? MOST_DISTANCES - 1 : LONGEST_MATCH)) return entry(IS_BAD, 0, 0);
  if (is_distance) return range(0, 1, 1);
  if (found.symbol <= END_OF_BLOCK)
    return entry(found.symbol < END_OF_BLOCK ? IS_LITERAL : IS_END, found.symbol, 0);
  return found.symbol == LONGEST_MATCH ? entry(IS_LENGTH, 258, 0) : range(IS_LENGTH, 3, 2);
}

__device__ inline bool build_code(const u8* lengths, int symbols, bool is_distance) {
  return codes[is_distance].build(lengths, symbols, table + (is_distance << LITERAL_BITS),
                                  is_distance ? DISTANCE_BITS : LITERAL_BITS,
                                  [&](Code::Found found) { return entry_of(found, is_distance); });
}

// One thread's place in the window, and the entry that it read last.
//
// A warp loops until all its threads are done, and those that are do nothing. A plain loop may be
// compiled so that they part for good at the first branch, which is several times as slow.
struct Reader {
  u32 at;  // The flag of a stop is added to it, which puts it past any limit.
  u32 entry = 0;

  // A match is read to its end.
  __device__ bool is_before(u32 limit) const { return (at < limit) | bool(entry & IS_LENGTH); }

  // If it is not wanted, the bits may be any that were left in the window.
  __device__ u32 next_value(bool wanted) {
    const u32 bits = peek(at % IS_END);
    const bool is_distance = entry & IS_LENGTH;
    entry = table[is_distance ? 1 << LITERAL_BITS | low_bits(bits, DISTANCE_BITS)
                              : low_bits(bits, LITERAL_BITS)];
    if (wanted & !entry)
      entry = entry_of(codes[is_distance].search(bits, DISTANCE_BITS + 1), is_distance);
    entry = wanted ? entry : 0;
    at += entry & (BITS | IS_END | IS_BAD);
    return (entry >> VALUE_SHIFT) + (low_bits(bits, entry & BITS) >> (entry >> CODE_SHIFT & BITS));
  }
};

__constant__ u8 LENGTH_ORDER[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};

__device__ inline u32 take(u32& at, u32 count) {
  const u32 bits = low_bits(peek(at), count);
  return at += count, bits;
}

// Builds a block's codes, from its header in the window if `dynamic`.
__device__ inline bool read_codes(bool dynamic, u32& at) {
  __shared__ u8 lengths[288 + 32];
  u32 literals = 288, distances = 32;
  if (dynamic) {
    literals = 257 + take(at, 5), distances = 1 + take(at, 5);
    const u32 given = 4 + take(at, 4), n = threadIdx.x;
    if (n < sizeof LENGTH_ORDER) lengths[LENGTH_ORDER[n]] = n < given ? peek(at + 3 * n) % 8 : 0;
    at += 3 * given;
    // The lengths have a code of their own, whose symbols are read as if they were literals.
    const auto as_literal = [](Code::Found found) { return entry_of(found, false); };
    if (!codes[0].build(lengths, sizeof LENGTH_ORDER, table, LENGTH_BITS, as_literal)) return false;
    at = by_leader([&]() -> u32 {
      for (u32 done = 0, length = 0; done < literals + distances;) {
        const u32 entry = table[low_bits(peek(at), LENGTH_BITS)], symbol = entry >> VALUE_SHIFT;
        at += entry & BITS;
        if (!entry || (symbol == 16 && !done)) return 0;
        u32 times = 1;
        if (symbol < 16) length = symbol;
        else if (symbol == 16) times = 3 + take(at, 2);
        else length = 0, times = symbol == 17 ? 3 + take(at, 3) : 11 + take(at, 7);
        if (done + times > literals + distances) return 0;
        while (times--) lengths[done++] = length;
      }
      return at;
    });
    if (!at || literals > LONGEST_MATCH + 1 || distances > MOST_DISTANCES) return false;
  } else {
    for (u32 n = threadIdx.x; n < literals + distances; n += THREADS)
      lengths[n] = n < 144 ? 8 : n < 256 ? 9 : n < 280 ? 7 : n < 288 ? 8 : 5;
  }
  return build_code(lengths, literals, false) && build_code(lengths + literals, distances, true);
}

__device__ inline Share scan(u32 start, u32 limit) {
  static_assert(SHARE_BITS < IS_LENGTH / IS_LITERAL);
  Reader reader = {start};
  u32 counts = 0, matched = 0;  // The sums of the flags count both literals and matches.
  while (__any_sync(~0u, reader.is_before(limit))) {
    const u32 value = reader.next_value(reader.is_before(limit));
    counts += reader.entry & (IS_LITERAL | IS_LENGTH);
    matched += reader.entry & IS_LENGTH ? value : 0;
  }
  const Stop stop = reader.at & IS_END ? END_CODE : reader.at & IS_BAD ? BAD_CODE : NO_STOP;
  const u32 literals = counts % IS_LENGTH / IS_LITERAL;
  return {start, reader.at % IS_END, stop, literals, counts / IS_LENGTH, literals + matched};
}

// Decodes the shares again, and writes them from `written` on. Returns where they end.
__device__ inline int write_shares(const Share& own, u8* out, int written, int capacity) {
  const PrefixSum literals = prefix_sum(own.literals), matches = prefix_sum(own.matches);
  const PrefixSum bytes = prefix_sum(own.bytes);
  const int end = written + bytes.total;
  if (end > capacity) return REFUSED;

  // The literals wait at the end of the output.
  u8* waiting = out + capacity - literals.total;
  u8* next_literal = waiting + literals.before;
  Reader reader = {own.start};
  u32 number = matches.before;
  int place = written + bytes.before, shift = literals.before - place, length = 0;
  for (u32 first = 0; first <= matches.total; first += SEQUENCES) {
    LiteralWriter writer(next_literal);
    const auto goes_on = [&] { return reader.is_before(own.end) & (number < first + SEQUENCES); };
    while (__any_sync(~0u, goes_on())) {
      const u32 value = reader.next_value(goes_on());
      if (length) sequences[number++ - first] = {place, place + length, shift, value};
      const bool is_literal = reader.entry & IS_LITERAL;
      writer.put(value, is_literal);
      place += length + is_literal, shift -= length;
      length = reader.entry & IS_LENGTH ? value : 0;
    }
    next_literal = writer.finish();
    const u32 left = matches.total - first;
    if (threadIdx.x == 0 && left < SEQUENCES)
      sequences[left] = {end, end, int(literals.total - end), 0};
    written = write_sequences(min(left + 1, u32(SEQUENCES)), waiting, out, written);
    if (written == REFUSED) break;
  }
  return written;
}

// Decodes a bare stream at the start of `in`, and takes it off.
__device__ inline int inflate(Bytes& in, u8* out, int capacity) {
  enum { STORED, FIXED, DYNAMIC };
  int written = 0;
  u32 at = 0;  // In bits.
  const auto advance = [&] {
    const bool inside = at <= 8 * in.size;
    in = in.after(at / 8), at %= 8;
    return inside;
  };
  for (int blocks = most_blocks(capacity); blocks > 0; --blocks) {
    load_bytes(HEADER_WORDS, in, 0);
    const u32 is_last = take(at, 1), kind = take(at, 2);
    if (kind == STORED) {
      const u32 start = (at + 7) / 8 + 4, size = in.number(start - 4, 2);
      if ((size ^ in.number(start - 2, 2)) != 0xFFFF || written + int(size) > capacity)
        return REFUSED;
      copy(in.after(start).first(size), out + written);
      written += size, at = 8 * (start + size);
    } else {
      if (kind > DYNAMIC || !read_codes(kind == DYNAMIC, at)) return REFUSED;
      // Every window gives some output, or ends the block.
      for (Stop stop = NO_STOP; !stop;) {
        if (!advance() || !in.size) return REFUSED;
        load_bytes(min(in.size / 4 + 1, u32(WINDOW_WORDS)), in, 0);
        const Shares shares = share_out(at, 8 * in.size, SHARE_BITS, scan);
        at = shares.end, stop = shares.stop;
        written = stop == BAD_CODE ? REFUSED : write_shares(shares.own, out, written, capacity);
        if (written == REFUSED) return REFUSED;
      }
    }
    if (is_last) at += -at % 8;
    if (!advance()) return REFUSED;
    if (is_last) return written;
  }
  return REFUSED;
}

// As libtiff does, it ignores whatever follows the checksum.
__device__ inline int unzlib(Bytes in, u8* out, int capacity) {
  constexpr u32 DEFLATE = 8, HAS_DICTIONARY = 0x20;
  if ((in[0] & 0x8F) != DEFLATE || in[1] & HAS_DICTIONARY || (in[0] << 8 | in[1]) % 31)
    return REFUSED;
  in = in.after(2);
  const int written = inflate(in, out, capacity);
  if (written == REFUSED || in.size < 4) return REFUSED;
  return adler32_of(out, written) == in.word(0) ? written : REFUSED;
}

// One member.
__device__ inline int gunzip(Bytes in, u8* out, int capacity) {
  enum { HAS_CRC = 2, HAS_EXTRA = 4, HAS_NAME = 8, HAS_COMMENT = 16, RESERVED = 0xE0 };
  constexpr u32 LONGEST_HEADER = 1 << 17;
  const Bytes header = in.first(LONGEST_HEADER);
  const u32 flags = header[3];
  u32 at = 10;
  if (flags & HAS_EXTRA) at += 2 + header.number(at, 2);
  for (int text = HAS_NAME; text <= HAS_COMMENT; text *= 2)
    while (flags & text && header[at++]) {
    }
  if (header.number(0, 3) != 0x088B1F || flags & RESERVED || at >= header.size) return REFUSED;
  if (flags & HAS_CRC && u16(Crc32::of(in.data, at)) != in.number(at, 2)) return REFUSED;
  in = in.after(at + (flags & HAS_CRC ? 2 : 0));
  const int written = inflate(in, out, capacity);
  if (written == REFUSED || in.size != 8 || in.word(4) != u32(written)) return REFUSED;
  return Crc32::of(out, written) == in.word(0) ? written : REFUSED;
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) decode_zlib(const Job job) {
  decode_stream(job, unzlib);
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) decode_gzip(const Job job) {
  decode_stream(job, gunzip);
}

extern "C" __global__ void __launch_bounds__(THREADS, 8) decode_blosc_zlib(const Job job) {
  decode_blosc(job, BLOSC_ZLIB, unzlib);
}
