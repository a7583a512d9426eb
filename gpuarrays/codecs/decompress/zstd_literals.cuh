// The literals of a zstd block (RFC 8878, sections 3.1.1.3.1 and 4.2).
//
// zstd reads codes from the end of a stream, and gives the lowest to the longest. With the bits
// reversed and inverted, and the symbols inverted too, they are canonical codes like deflate's.
#pragma once
#include "../prefix_sum.cuh"
#include "fse.cuh"
#include "sequences.cuh"

constexpr int MOST_CODE_BITS = 11, MOST_WEIGHTS = 255;

__shared__ u16 literal_table[1 << MOST_CODE_BITS];  // A literal times 256, plus its code's length.

__device__ inline u32 read_literal(u32& at) {
  const u32 entry = literal_table[low_bits(peek(at), MOST_CODE_BITS)];
  return at += entry % 256, entry / 256;
}

// For the leader. Two states take turns, until the bits run out. Returns the number of weights.
__device__ inline int decode_weights(Bytes in, Backwards bits, u8* weights) {
  __shared__ Distribution distribution;
  __shared__ State states[64];
  const u32 size = in.size;
  if (!distribution.read(in, MOST_CODE_BITS + 1, 6) || !in.size) return 0;
  build_states(distribution, states, [](u32) { return 0; });
  bits.start += 8 * (size - in.size);
  u32 state = bits.take(distribution.accuracy), other = bits.take(distribution.accuracy);
  for (int count = 0; count + 2 <= MOST_WEIGHTS && bits.left() >= 0;) {
    weights[count++] = states[state].symbol();
    const u32 next = bits.after(states[state]);
    if (bits.left() < 0) return weights[count] = states[other].symbol(), count + 1;
    state = other, other = next;
  }
  return 0;
}

// Takes the description of a code off the start of `in`.
__device__ inline bool read_literal_code(Bytes& in) {
  __shared__ u8 weights[MOST_WEIGHTS + 1], lengths[256];
  __shared__ Code code;
  const bool is_plain = in[0] >= 128;
  const u32 size = is_plain ? (in[0] - 126) / 2 : in[0];
  const Bytes description = in.after(1).first(size);
  if (1 + size > in.size || (!is_plain && bits_in(description) < 0)) return false;
  const Backwards bits = Backwards::load(40, description, is_plain ? 0 : bits_in(description));
  const int longest = by_leader([&] {
    const int count = is_plain ? in[0] - 127 : decode_weights(description, bits, weights);
    u32 total = 0, lightest = 0;
    for (int n = 0; n < count; ++n) {
      if (is_plain) weights[n] = n % 2 ? description[n / 2] % 16 : description[n / 2] / 16;
      total += 1 << weights[n] >> 1, lightest += weights[n] == 1;
    }
    // The last weight is whatever completes the code.
    const int most = log2_of(total) + 1;
    const u32 rest = (1 << most) - total;
    for (int n = count; n <= MOST_WEIGHTS; ++n) weights[n] = n == count ? log2_of(rest) + 1 : 0;
    return lightest && most <= MOST_CODE_BITS && __popc(rest) == 1 ? most : 0;
  });
  if (!longest) return false;
  for (int n = threadIdx.x; n < 256; n += THREADS)
    lengths[255 - n] = weights[n] ? longest + 1 - weights[n] : 0;
  in = in.after(1 + size);
  const auto entry_of = [](Code::Found found) { return (255 - found.symbol) << 8 | found.length; };
  return code.build(lengths, 256, literal_table, MOST_CODE_BITS, entry_of);
}

// A stream of exactly `count` codes.
__device__ inline bool decode_literals(Bytes in, u8* out, int count) {
  const int bits = bits_in(in);
  if (bits < 0) return false;
  // Codes that all have one length never fall into step, so their shares have to start in it.
  const u32 share_bits = SHARE_BITS - SHARE_BITS % (literal_table[0] % 256);
  for (u32 at = 8 * in.size - bits; at != 8 * in.size;) {
    if (at > 8 * in.size) return false;
    in.size -= at / 8, at %= 8;
    const auto word_at = [&](int n) { return ~__brev(in.word(in.size - 4 - 4 * n)); };
    load_window(min(in.size / 4 + 1, u32(WINDOW_WORDS)), word_at);
    const Shares shares = share_out(at, 8 * in.size, share_bits, [](u32 start, u32 limit) {
      Share share = {start, start};
      for (; share.end < limit; ++share.literals) read_literal(share.end);
      return share;
    });
    const PrefixSum literals = prefix_sum(shares.own.literals);
    if ((count -= literals.total) < 0) return false;
    LiteralWriter writer(out + literals.before);
    for (at = shares.own.start; at < shares.own.end;) writer.put(read_literal(at));
    writer.finish();
    out += literals.total, at = shares.end;
  }
  return count == 0;
}

// Takes the literals off the start of a block. Unless they are stored plainly, they are written
// to the end of the `room` bytes before `end`. The result has no data if they are refused.
__device__ inline Bytes read_literals(Bytes& in, u8* end, u32 room, bool& has_code) {
  enum { PLAIN, REPEATED, NEW_CODE, SAME_CODE };
  const u32 kind = in[0] % 4, format = in[0] / 4 % 4;
  const bool is_coded = kind >= NEW_CODE;
  const u32 header = is_coded ? max(format, 1u) + 2 : format % 2 ? 2 + format / 2 : 1;
  const u64 sizes = in.number(0, header) >> (header == 1 ? 3 : 4);
  const u32 count = is_coded ? low_bits(sizes, 4 * header - 2) : sizes;
  const u32 size = is_coded ? sizes >> (4 * header - 2) : kind == PLAIN ? count : 1;
  if (header + size > in.size || count > room) return {};
  Bytes body = in.after(header).first(size);
  in = in.after(header + size);
  if (kind == PLAIN) return body;

  u8* out = end - count;
  if (kind == REPEATED) return fill(out, count, [&](int) { return body[0]; }), Bytes{out, count};
  if (kind == NEW_CODE) has_code = read_literal_code(body);
  const u32 streams = format ? 4 : 1, each = (count + streams - 1) / streams;
  if (!has_code || count < (format ? 6 : 1)) return {};
  const Bytes lengths = body;
  body = body.after(2 * (streams - 1));
  for (u32 n = 0; n < streams; ++n) {
    const u32 length = n + 1 < streams ? lengths.number(2 * n, 2) : body.size;
    if (!decode_literals(body.first(length), out + n * each, min(each, count - n * each)))
      return {};
    body = body.after(length);
  }
  return {out, count};
}
