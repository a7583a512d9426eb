// What the stages of the JPEG 2000 decoder share. `device.py` fills Job and explains the stages.
#pragma once
#include "../tiles.cuh"

constexpr int MAX_COMPONENTS = 3;
constexpr int MAX_LEVELS = 10;
constexpr int MAX_LAYERS = 127;
constexpr int MAX_BLOCK_EDGE = 64;
constexpr int MAX_TREE_HEIGHT = 8;

// A code-block is scanned in stripes, column by column. A group is as much of a stripe as has a
// bit in one word.
constexpr int STRIPE_HEIGHT = 4;
constexpr int GROUP_WIDTH = 8;

// What became of a tile. Later stages skip a tile that is not DECODED, and the host decoder either
// reads it or names its fault. `device.py` has the same list.
enum Status : int {
  DECODED,
  UNEXPECTED_HEADER,
  RARE_LAYOUT,
  RARE_CODING,
  UNEXPECTED_PACKET,
  OUT_OF_RANGE,
};

enum Progression : u8 { LRCP, RLCP, RPCL, PCRL, CPRL };

// How Y, Cb and Cr become RGB, if the codestream has no transform for that.
enum Conversion : u8 { UNCONVERTED, AS_OPENJPEG, AS_JPEG };

// Which filters were high-pass, as bits.
enum Orientation : u8 { LL, HL, LH, HH };

struct Pair {
  int x, y;
};

__device__ inline int ceil_shift(int n, int shift) { return (n + (1 << shift) - 1) >> shift; }
__device__ inline Pair ceil_shift(Pair size, Pair shift) {
  return {ceil_shift(size.x, shift.x), ceil_shift(size.y, shift.y)};
}

struct Component {
  // These stay where the file has them, and have been checked.
  const u8* precinct_sizes;  // A byte for each resolution, or null if there are no precincts.
  const u8* quantisation;    // Sqcd, and then the steps.
  Pair size;
  Pair halved;  // 1 on an axis that is subsampled.
  Pair block;   // The exponents of the code-blocks' nominal size.
  int levels;
  bool reversible;

  __device__ Pair size_after(int halvings) const { return ceil_shift(size, {halvings, halvings}); }
};

struct Codestream {
  Component component[MAX_COMPONENTS];
  int components, precision, layers;
  Progression progression;
  Conversion conversion;
  bool is_signed, transformed, wrapped;
  bool marks_packets, marks_headers;  // With SOP, and with EPH.
  u32 first_part;                     // Where the first SOT is in the tile.
  u32 blocks;
  i64 first_block, first_piece;  // In Job::blocks and Job::pieces.
};
static_assert(sizeof(Codestream) == 192, "_CODESTREAM_BYTES in device.py");

// The bytes that one layer adds to a code-block.
struct Piece {
  const u8* start;
  u32 length;
  u32 next;  // How many pieces further on the block's next one is, or 0.
};
static_assert(sizeof(Piece) == 16, "_PIECE_BYTES in device.py");

struct TagNode {
  u8 least : 7;
  u8 known : 1;
};

// It starts as zeros.
struct CodeBlock {
  // A node of a tag tree is kept by the top left block under it, at its height.
  TagNode first_layer[MAX_TREE_HEIGHT], empty_planes[MAX_TREE_HEIGHT];
  Piece *first, *last;
  i64 first_word;  // In Job::words: the signs and then each plane, with a word for each group.
  u32 corner;      // Its first coefficient among those of the tile.
  float step;      // Of quantisation, or 0 if it is reversible.
  u32 bytes;
  u8 width, height;
  Orientation orientation;
  u8 planes, passes, extra_length_bits;

  __device__ int stripes() const { return (height + STRIPE_HEIGHT - 1) / STRIPE_HEIGHT; }
  __device__ int groups_across() const { return (width + GROUP_WIDTH - 1) / GROUP_WIDTH; }
  __device__ int groups() const { return stripes() * groups_across(); }
};
static_assert(sizeof(CodeBlock) == 64, "_BLOCK_BYTES in device.py");

// The top plane has one coding pass, and the others have all three.
enum Pass { SIGNIFICANCE, REFINEMENT, CLEANUP, PASSES };
__device__ inline int type_of(int pass) { return (pass + CLEANUP) % PASSES; }
__device__ inline int plane_of(int pass) { return (pass + CLEANUP) / PASSES; }

// What the batch needs, which tiles add to as they are parsed. `_Totals` in device.py.
struct Totals {
  u64 blocks, pieces, words, queued;
  u64 levels;  // The most that any component has.
  u64 taken;   // From the queue.
};

struct Job {
  Batch batch;
  i64 container_says_ycbcr;
  i64 samples;
  int* status;
  Codestream* codestreams;
  Totals* totals;

  // Once the headers are read.
  CodeBlock* blocks;
  Piece* pieces;
  i64* keys;  // For each block. They start as zeros.

  // Once the packets are read.
  const i64* queue;  // The numbers of the blocks, in the order of their keys.
  u32* words;
  u32* scratch;  // For the coding passes, and then for the coefficients.
  i64 lanes;     // How many threads of each warp decode code-blocks.

  // The last three stages take some tiles at a time.
  i64 first_tile;
  i64 halvings;  // Of the resolution that the wavelet makes.

  __device__ i64 tile_number() const { return first_tile + blockIdx.x; }

  // A component has three planes of int or float, all as wide as a tile: its subbands, with the
  // lowest at the top left, and two that resolutions take in turn. The second is half as high.
  __device__ int pitch() const { return batch.tile_width; }
  __device__ int component_size() const { return (5 * batch.tile_height + 1) / 2 * pitch(); }
  __device__ u32* subbands(int component) const {
    return scratch + (blockIdx.x * samples + component) * component_size();
  }
  __device__ u32* resolution(const Codestream& stream, int component, int halvings) const {
    const bool lowest = halvings == stream.component[component].levels;
    return subbands(component) + (lowest ? 0 : 1 + halvings % 2) * batch.tile_height * pitch();
  }
};
