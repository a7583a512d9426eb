// The MQ arithmetic decoder (Annex C), and the contexts that a code-block has for it (Table D.7).
#pragma once
#include "job.cuh"

// The first of each sort.
enum Context : int {
  ZERO_CONTEXT = 0,
  SIGN_CONTEXT = 9,
  FIRST_REFINEMENT_CONTEXT = 14,
  REFINEMENT_CONTEXT = 16,
  RUN_CONTEXT,
  UNIFORM_CONTEXT,
  CONTEXTS,
};

// Table C.2.
struct Estimate {
  u16 qe;
  u8 after_likely, after_unlikely;
  bool switches = false;
};
constexpr int ESTIMATES = 47;
__device__ const Estimate ESTIMATE[ESTIMATES] = {
    {0x5601, 1, 1, true}, {0x3401, 2, 6},   {0x1801, 3, 9},         {0x0AC1, 4, 12},
    {0x0521, 5, 29},      {0x0221, 38, 33}, {0x5601, 7, 6, true},   {0x5401, 8, 14},
    {0x4801, 9, 14},      {0x3801, 10, 14}, {0x3001, 11, 17},       {0x2401, 12, 18},
    {0x1C01, 13, 20},     {0x1601, 29, 21}, {0x5601, 15, 14, true}, {0x5401, 16, 14},
    {0x5101, 17, 15},     {0x4801, 18, 16}, {0x3801, 19, 17},       {0x3401, 20, 18},
    {0x3001, 21, 19},     {0x2801, 22, 19}, {0x2401, 23, 20},       {0x2201, 24, 21},
    {0x1C01, 25, 22},     {0x1801, 26, 23}, {0x1601, 27, 24},       {0x1401, 28, 25},
    {0x1201, 29, 26},     {0x1101, 30, 27}, {0x0AC1, 31, 28},       {0x09C1, 32, 29},
    {0x08A1, 33, 30},     {0x0521, 34, 31}, {0x0441, 35, 32},       {0x02A1, 36, 33},
    {0x0221, 37, 34},     {0x0141, 38, 35}, {0x0111, 39, 36},       {0x0085, 40, 37},
    {0x0049, 41, 38},     {0x0025, 42, 39}, {0x0015, 43, 40},       {0x0009, 44, 41},
    {0x0005, 45, 42},     {0x0001, 45, 43}, {0x5601, 46, 46},
};

// A state is an estimate and the likely symbol. One word holds all that a decision needs: from the
// top, Qe in 16 bits, the next state after an unlikely symbol in 8 and after a likely one in 7, and
// the likely symbol.
struct MqTables {
  u32 states[2 * ESTIMATES];
  u32 contexts[CONTEXTS][THREADS];

  // Every thread of the block has to call this, and then meet the others.
  __device__ void fill() {
    if (threadIdx.x >= 2 * ESTIMATES) return;
    const Estimate estimate = ESTIMATE[threadIdx.x / 2];
    const u32 likely = threadIdx.x % 2;
    states[threadIdx.x] = u32(estimate.qe) << 16 |
                          (2 * estimate.after_unlikely + (likely ^ estimate.switches)) << 8 |
                          (2 * estimate.after_likely + likely) << 1 | likely;
  }
};

class MqDecoder {
 public:
  __device__ MqDecoder(MqTables& tables, const Piece* first) : tables(tables), piece(first) {
    for (int context = 0; context < CONTEXTS; ++context) state(context) = tables.states[0];
    state(ZERO_CONTEXT) = tables.states[2 * 4];
    state(RUN_CONTEXT) = tables.states[2 * 3];
    state(UNIFORM_CONTEXT) = tables.states[2 * 46];
    byte = fetch();
    next = fetch();
    code = byte << 16;
    feed();
    code <<= 7;
    fed -= 7;
  }

  __device__ int decode(int context) {
    const u32 now = state(context), qe = now & 0xFFFF0000;
    const bool below = code < qe;
    int symbol = now & 1;
    interval -= qe;
    if (!below) code -= qe;
    if (below || interval < HALF) {
      // The likely symbol has the larger part, whichever that is.
      const bool unlikely = below != (interval < qe);
      if (below) interval = qe;
      symbol ^= unlikely;
      state(context) = tables.states[now >> (unlikely ? 8 : 1) & 0x7F];
      renormalise();
    }
    return symbol;
  }

 private:
  static constexpr u32 HALF = 1u << 31;

  MqTables& tables;
  u32 interval = HALF, code;  // The registers A and C, both at the top of their words.
  int fed;                    // Bits of `code` that are yet to be shifted up.
  u32 byte, next;
  const Piece* piece;  // The one after that which is being read.
  const u8* at = nullptr;
  u32 left = 0;

  __device__ u32& state(int context) { return tables.contexts[context][threadIdx.x]; }

  // After its last byte, a block seems to have a marker.
  __device__ u32 fetch() {
    if (!left) {
      if (!piece) return 0xFF;
      at = piece->start;
      left = piece->length;
      piece = piece->next ? piece + piece->next : nullptr;
    }
    --left;
    return *at++;
  }

  __device__ void feed() {
    const bool stuffed = byte == 0xFF;
    if (stuffed && next > 0x8F) {
      code += 0xFF00;
      fed = 8;
      return;
    }
    code += next << (8 + stuffed);
    fed = 8 - stuffed;
    byte = next;
    next = fetch();
  }

  __device__ void renormalise() {
    int shift = __clz(interval);
    interval <<= shift;
    while (shift > fed) {
      code <<= fed;
      shift -= fed;
      feed();
    }
    code <<= shift;
    fed -= shift;
  }
};
