// Deflate (RFC 1951), in the wrappers of zlib (RFC 1950) and gzip (RFC 1952).
#include "../checksums.cuh"
#include "../prefix_sum.cuh"
#include "blosc.cuh"
#include "huffman.cuh"

constexpr u32 END_OF_BLOCK = 256, LONGEST_MATCH = 285, MOST_DISTANCES = 30;
constexpr int HEADER_WORDS = 144;  // The longest header of a block, and then some.

__shared__ Code<288, 11> literal_code;  // Also the lengths of matches.
__shared__ Code<32, 9> distance_code;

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
    // The code for the lengths of the other codes borrows the place of one.
    if (!distance_code.build(lengths, sizeof LENGTH_ORDER)) return false;
    at = by_leader([&]() -> u32 {
      for (u32 done = 0, length = 0; done < literals + distances;) {
        const u32 symbol = distance_code.read(at);
        if (symbol > 18 || (symbol == 16 && !done)) return 0;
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
  return literal_code.build(lengths, literals) &&
         distance_code.build(lengths + literals, distances);
}

// Symbols stand for ranges, which double in size every 2^`steps` symbols.
__device__ inline u32 in_range(u32 symbol, u32 steps, u32& at) {
  const u32 extra = max(symbol >> steps, 1u) - 1;
  return ((symbol - (extra << steps)) << extra) + take(at, extra);
}

struct Match {
  u32 length, distance;  // The length is zero if it is invalid.
};

// What follows the symbol of a length.
__device__ inline Match read_match(u32 symbol, u32& at) {
  if (symbol > LONGEST_MATCH) return {};
  const u32 length = symbol == LONGEST_MATCH ? 258 : 3 + in_range(symbol - 257, 2, at);
  symbol = distance_code.read(at);
  return symbol < MOST_DISTANCES ? Match{length, 1 + in_range(symbol, 1, at)} : Match{};
}

__device__ inline Share scan(u32 start, u32 limit) {
  Share share = {start, start};
  while (share.end < limit) {
    const u32 symbol = literal_code.read(share.end);
    if (symbol < END_OF_BLOCK) {
      ++share.literals;
      continue;
    }
    const u32 length = symbol == END_OF_BLOCK ? 0 : read_match(symbol, share.end).length;
    if (!length) {
      share.stop = symbol == END_OF_BLOCK ? END_CODE : BAD_CODE;
      break;
    }
    ++share.matches, share.bytes += length;
  }
  share.bytes += share.literals;
  return share;
}

// Decodes the shares again, and writes them from `written` on. Returns where they end.
__device__ inline int write_shares(const Share& own, u8* out, int written, int capacity) {
  const PrefixSum literals = prefix_sum(own.literals), matches = prefix_sum(own.matches);
  const PrefixSum bytes = prefix_sum(own.bytes);
  const int end = written + bytes.total;
  if (end > capacity) return REFUSED;

  // The literals wait at the end of the output.
  u8* waiting = out + capacity - literals.total;
  LiteralWriter writer = {waiting + literals.before};
  u32 at = own.start, number = matches.before;
  int place = written + bytes.before, shift = literals.before - place;
  for (u32 first = 0; first <= matches.total; first += SEQUENCES) {
    while (at < own.end && number < first + SEQUENCES) {
      const u32 symbol = literal_code.read(at);
      if (symbol < END_OF_BLOCK) writer.put(symbol), ++place;
      if (symbol <= END_OF_BLOCK) continue;
      const Match match = read_match(symbol, at);
      sequences[number++ - first] = {place, int(place + match.length), shift, match.distance};
      place += match.length, shift -= match.length;
    }
    writer.flush();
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
        const Shares shares = share_out(at, 8 * in.size, scan);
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

extern "C" __global__ void __launch_bounds__(THREADS) decode_zlib(const Job job) {
  decode_stream(job, unzlib);
}

extern "C" __global__ void __launch_bounds__(THREADS) decode_gzip(const Job job) {
  decode_stream(job, gunzip);
}

extern "C" __global__ void __launch_bounds__(THREADS) decode_blosc_zlib(const Job job) {
  decode_blosc(job, BLOSC_ZLIB, unzlib);
}
