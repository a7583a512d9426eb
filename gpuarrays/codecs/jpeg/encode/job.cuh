// What the stages of the JPEG encoder share. `device.py` fills Job.
//
// The 8x8 blocks of a tile are numbered in the order of its scan. From stage 2 on, blockIdx.x is
// the tile, and blockIdx.y one of its parts, each of which is a run of those blocks.
#pragma once
#include "../format.cuh"

constexpr int LUMA_BLOCKS = 4, MCU_BLOCKS = 6;  // In an MCU of 4:2:0. A grey one is a single block.
constexpr int TABLES = 4;                       // DC and AC for luma, then for chroma.
constexpr int SYMBOLS = 256;
constexpr int MOST_SYMBOLS = 162;  // That 8-bit pixels can give in one table.
constexpr int MOST_TOKENS = BLOCK_SIZE - 1;

// The bits that a scan has room for, for each coefficient. The coefficients of 8-bit pixels have a
// root mean square of at most 128, so their values average at most 8 bits. A code with 5 bits for
// each symbol that has no zeros, and 9 for the others, would add at most 5. An optimised code does
// no worse over a tile, but for a fraction of a bit where it is cut to MAX_CODE_LENGTH.
constexpr int SCAN_BITS = 14;

// A symbol, and the bits of a value that follow its code.
struct Token {
  u16 packed;  // Four bits count the zeros. Then come the value's bits, after a leading 1.

  __device__ static Token of(int zeros_before, int value) {
    const int leading = 1 << (32 - __clz(abs(value)));
    return {u16(zeros_before << 12 | (value < 0 ? value + 2 * leading - 1 : value + leading))};
  }
  __device__ int size() const { return 31 - __clz(packed & 0xFFF); }
  __device__ int symbol() const { return packed >> 12 << 4 | size(); }
  __device__ u32 bits() const { return packed & ((1 << size()) - 1); }
};

// A symbol's Huffman code, followed by zeros in place of its value's bits.
struct Code {
  u32 packed;

  __device__ static Code of(u32 code, int length, int symbol) {
    const int size = symbol & 15;
    return {code << size << 5 | (length + size)};
  }
  __device__ u32 bits() const { return packed >> 5; }
  __device__ int length() const { return packed & 31; }
};

struct alignas(4) BlockSummary {
  short dc;    // Quantised.
  u16 tokens;  // Of its AC coefficients.
};

// The segments that are the same in every tile, as libjpeg-turbo writes them.
struct alignas(8) Header {
  u8 quanta[2][BLOCK_SIZE];  // For luma and chroma, in zigzag order.
  u8 frame_bytes, scan_bytes;
  u8 bytes[198];  // All that comes before the Huffman tables, and then the SOS segment.
};

// A tile's Huffman tables.
struct Coding {
  Code codes[TABLES * SYMBOLS];
  u64 scan_bytes;  // Before stuffing.
  u32 segment_bytes;
  u8 segments[TABLES * (5 + MAX_CODE_LENGTH + MOST_SYMBOLS)];  // DHT.
};
static_assert(sizeof(Coding) == 4840, "_CODING_BYTES in device.py");

struct Part {
  u32 counts[TABLES * SYMBOLS];
  u64 first_bit;
};
static_assert(sizeof(Part) == 4104, "_PART_BYTES in device.py");

struct Pixels {
  const u8* data;
  i64 planes, height, width, samples;
  i64 plane_step, row_step, column_step, sample_step;
};

struct Job {
  Pixels pixels;
  i64 height, width;  // Of a tile.
  i64 blocks, part_count, part_blocks;
  i64 blank;  // The value of a tile that is left out, or -1.
  i64 checksum_bytes;
  Header header;
  u8* is_kept;  // For each tile. It starts as zeros.
  BlockSummary* summaries;
  Token* tokens;
  Part* parts;
  Coding* codings;
  u32* scans;    // Each word has its first bit at the top.
  i64* lengths;  // Of each part's share of the stream.
  // Only the last stages have these.
  const i64* offsets;  // Where each of those shares starts in `out`, and where the last one ends.
  u8* out;

  __device__ bool has_colour() const { return pixels.samples > 1; }
  __device__ int tables() const { return has_colour() ? TABLES : TABLES / 2; }
  __device__ i64 part() const { return blockIdx.x * part_count + blockIdx.y; }
  __device__ u32 first_block() const { return blockIdx.y * part_blocks; }
  __device__ u32 end_block() const { return min(blocks, first_block() + part_blocks); }
  __device__ u32* scan() const {
    return scans + blockIdx.x * blocks * (BLOCK_SIZE * SCAN_BITS / 32);
  }

  // A block is counted from the first tile's here. Its tokens are WARP apart, so that the threads
  // of a warp read theirs side by side.
  __device__ Token* tokens_of(u64 block) const {
    return tokens + block / WARP * (WARP * MOST_TOKENS) + block % WARP;
  }

  // Calls visit(index, token) for a block of this tile, with each symbol's index among all tables.
  template <class Visit>
  __device__ void for_each_token(u32 block, Visit visit) const {
    const u32 slot = block % MCU_BLOCKS;
    const bool is_chroma = has_colour() && slot >= LUMA_BLOCKS;
    u32 back = 1;  // To the block before it in its component.
    if (has_colour() && slot == 0) back = MCU_BLOCKS - LUMA_BLOCKS + 1;
    if (is_chroma) back = MCU_BLOCKS;

    const u64 at = blockIdx.x * blocks + block;
    const BlockSummary summary = summaries[at];
    const Token dc = Token::of(0, summary.dc - (block >= back ? summaries[at - back].dc : 0));
    const int dc_table = is_chroma ? 2 * SYMBOLS : 0, ac_table = dc_table + SYMBOLS;
    visit(dc_table + dc.symbol(), dc);

    constexpr int AHEAD = 4;  // Loads that are in flight together.
    const Token* from = tokens_of(at);
    for (int left = summary.tokens; left > 0; left -= AHEAD, from += AHEAD * WARP) {
      Token ac[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) ac[i] = i < left ? from[i * WARP] : Token{};
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        if (i < left) visit(ac_table + ac[i].symbol(), ac[i]);
    }
  }
};
