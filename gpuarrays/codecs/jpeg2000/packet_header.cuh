// What a packet's header says about the code-blocks of its precinct (B.10).
#pragma once
#include "geometry.cuh"
#include "reader.cuh"

constexpr int FIRST_LENGTH_BITS = 3, MAX_LENGTH_BITS = 24;
// With more planes, a magnitude or the 5/3 wavelet's sums could overflow.
constexpr int MAX_PLANES = 30, MAX_REVERSIBLE_PLANES = 22;

// A byte that follows 0xFF has seven bits.
struct Bits {
  Reader& reader;
  u32 byte = 0;
  int unread = 0;

  __device__ u32 take(int count) {
    u32 value = 0;
    for (; count; --count) {
      if (!unread) {
        unread = byte == 0xFF ? 7 : 8;
        byte = reader.take(1);
      }
      value = value << 1 | (byte >> --unread & 1);
    }
    return value;
  }
  __device__ void finish() { reader.at += byte == 0xFF; }
};

// The code-blocks of one subband that lie in a precinct.
struct Precinct {
  using Tree = TagNode (CodeBlock::*)[MAX_TREE_HEIGHT];

  CodeBlock* corner;
  int pitch;
  Pair blocks;

  __device__ CodeBlock& block(int x, int y) const { return corner[y * pitch + x]; }
  __device__ int tree_height() const { return 33 - __clz(max(blocks.x, blocks.y) - 1); }

  // A leaf's value, or `limit` if it is at least that.
  __device__ int read_tag(Bits& bits, Tree tree, int x, int y, int limit) const {
    int least = 0;
    for (int height = tree_height() - 1; height >= 0; --height) {
      TagNode& node = (block(x >> height << height, y >> height << height).*tree)[height];
      least = max(least, int(node.least));
      while (!node.known && least < limit) {
        node.known = bits.take(1);
        least += !node.known;
      }
      node.least = least;
    }
    return least;
  }
};

// Table B.4.
__device__ inline int read_passes(Bits& bits) {
  if (!bits.take(1)) return 1;
  if (!bits.take(1)) return 2;
  if (const int more = bits.take(2); more < 3) return 3 + more;
  if (const int more = bits.take(5); more < 31) return 6 + more;
  return 37 + bits.take(7);
}

// Updates a block, and sets `length` to the bytes that the packet has for it.
__device__ inline Status read_block(Bits& bits, const Precinct& precinct, int x, int y, int layer,
                                    u32& length) {
  CodeBlock& block = precinct.block(x, y);
  length = 0;
  if (block.passes) {
    if (!bits.take(1)) return DECODED;
  } else {
    if (precinct.read_tag(bits, &CodeBlock::first_layer, x, y, layer + 1) > layer) return DECODED;
    const int empty = precinct.read_tag(bits, &CodeBlock::empty_planes, x, y, block.planes);
    if (empty >= block.planes) return UNEXPECTED_PACKET;
    block.planes -= empty;
    if (block.planes > (block.step ? MAX_PLANES : MAX_REVERSIBLE_PLANES)) return OUT_OF_RANGE;
  }

  const int passes = read_passes(bits);
  if (plane_of(block.passes + passes - 1) >= block.planes) return UNEXPECTED_PACKET;
  block.passes += passes;
  while (block.extra_length_bits < MAX_LENGTH_BITS && bits.take(1)) ++block.extra_length_bits;
  const int length_bits = FIRST_LENGTH_BITS + block.extra_length_bits + 31 - __clz(passes);
  if (length_bits > MAX_LENGTH_BITS) return UNEXPECTED_PACKET;
  length = bits.take(length_bits);
  return DECODED;
}
