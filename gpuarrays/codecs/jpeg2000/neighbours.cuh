// A group of coefficients and those around it as the bits of one word, and the contexts that follow
// from those (D.3).
//
//      0 |  6 12 18 24 30 36 42 48 | 54
//     ---+-------------------------+---
//      1 |  7 13 19 25 31 37 43 49 | 55
//      2 |  8 14 20 26 32 38 44 50 | 56
//      3 |  9 15 21 27 33 39 45 51 | 57
//      4 | 10 16 22 28 34 40 46 52 | 58
//     ---+-------------------------+---
//      5 | 11 17 23 29 35 41 47 53 | 59
//
// The bits rise in the order of the scan, so a pass goes straight to the next coefficient that it
// has to code, and spends nothing on the others.
#pragma once
#include "mq.cuh"

using Mask = u64;

constexpr int COLUMN = STRIPE_HEIGHT + 2;  // From a bit to the one on its right.
constexpr int FIRST = COLUMN + 1;
constexpr Mask ROW_ABOVE = 0x041041041041ull << COLUMN;
constexpr Mask WHOLE_COLUMN = (1 << STRIPE_HEIGHT) - 1;

// The bits of a group that has so many columns and rows in its block.
__device__ inline Mask inside(int columns, int rows) {
  const Mask tops = ROW_ABOVE & ((1ull << COLUMN * (min(columns, GROUP_WIDTH) + 1)) - 1);
  return tops * ((2 << min(rows, STRIPE_HEIGHT)) - 2);
}

// A group's own 32 bits, still in order.
__device__ inline u32 squeeze(Mask mask) {
  mask >>= FIRST;
  mask = (mask & 0x00F00F00F00F) | (mask >> 2 & 0x0F00F00F00F0);
  mask = (mask & 0x0000FF0000FF) | (mask >> 4 & 0x00FF0000FF00);
  return (mask & 0xFFFF) | (mask >> 8 & 0xFFFF0000);
}

__device__ inline int first_of(Mask mask) { return __ffsll(mask) - 1; }

__device__ inline Mask next_to(Mask mask) {
  const Mask vertical = mask << 1 | mask >> 1, tall = mask | vertical;
  return vertical | tall << COLUMN | tall >> COLUMN;
}

// The neighbours of a coefficient that the scan has yet to reach.
__device__ inline Mask later_next_to(int at) { return Mask(1 << 1 | 7 << (COLUMN - 1)) << at; }

// Moves a coefficient to bit FIRST, with its neighbours.
__device__ inline u32 around(Mask mask, int at) { return mask >> (at - FIRST); }

// Whether nothing is significant in or next to the column that starts here.
__device__ inline bool is_quiet(Mask significant, int at) {
  return !(around(significant, at) % (1 << 3 * COLUMN));
}

// Table D.1, for each orientation and each pattern of 3 x 3 coefficients.
class ZeroContexts {
 public:
  // Every thread of the block has to call this, and then meet the others.
  __device__ void fill() {
    for (int pattern = threadIdx.x; pattern < PATTERNS; pattern += THREADS) {
      const int across = __popc(pattern & 0b000'010'010), down = __popc(pattern & 0b101'000'000);
      const int diagonal = __popc(pattern & 0b000'101'101), straight = across + down;
      table[LL][pattern] = table[LH][pattern] = along_edges(across, down, diagonal);
      table[HL][pattern] = along_edges(down, across, diagonal);
      table[HH][pattern] = diagonal >= 3   ? 8
                           : diagonal == 2 ? 6 + min(straight, 1)
                                           : 3 * diagonal + min(straight, 2);
    }
  }

  // A pattern has the left column, the right one, and then the middle one.
  __device__ int of(Orientation orientation, Mask significant, int at) const {
    const u32 columns = around(significant, at) & 0b111'000111'000111;
    return ZERO_CONTEXT + table[orientation][(columns | columns >> 9) % PATTERNS];
  }

 private:
  static constexpr int PATTERNS = 1 << 9;
  u8 table[4][PATTERNS];

  __device__ static int along_edges(int along, int across, int diagonal) {
    if (along == 2) return 8;
    if (along == 1) return across ? 7 : 5 + min(diagonal, 1);
    return across ? 2 + across : min(diagonal, 2);
  }
};

// Tables D.2 and D.3, from -4 to 4. Its size is the context; its sign is the likely one.
__device__ inline int sign_hint(Mask significant, Mask negative, int at) {
  const u32 present = around(significant, at), minus = around(negative, at);
  const auto vote = [&](u32 pair) {
    return max(-1, min(__popc(present & pair) - 2 * __popc(minus & pair), 1));
  };
  return 3 * vote(1 << (FIRST - COLUMN) | 1 << (FIRST + COLUMN)) +
         vote(1 << (FIRST - 1) | 1 << (FIRST + 1));
}
