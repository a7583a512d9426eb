// TIFF's LZW, with a thread block for each stream and a thread for each code.
//
// A serial decoder needs each code before it can find the next. But between two Clear codes the
// width of the k-th code depends on k alone, so a round of THREADS codes can be read at once. And
// the table entry that code k makes is its own string plus the first byte of the next one, so the
// codes themselves are the table: code FIRST_ENTRY + k means string(k) + first(k + 1).
#include "../prefix_sum.cuh"
#include "streams.cuh"

constexpr u32 CLEAR = 256, END = 257, FIRST_ENTRY = 258;
constexpr u32 MOST_CODES = 3840;  // The last of them has to be a Clear: the table is full.
static_assert(MOST_CODES % THREADS == 0);

struct Table {
  u16 code[MOST_CODES];
  u16 length[MOST_CODES];  // Of each code's string.
  u8 first[MOST_CODES];
};

// How many bits lie between a Clear and the k-th code after it. Codes widen one entry early.
__device__ inline int bits_before(int k) {
  return 9 * k + max(k - 254, 0) + max(k - 766, 0) + max(k - 1790, 0);
}

// The k-th code from bit `start` on. A stream may stop without an END.
__device__ inline u32 read_code(Bytes in, i64 start, int k) {
  const i64 from = start + bits_before(k), to = start + bits_before(k + 1);
  if (to > 8 * in.size) return END;
  const i64 at = from / 8;
  const u32 window = in.data[at] << 16 | in.data[at + 1] << 8 | in[at + 2];
  return window >> (8 * at + 24 - to) & ((1u << (to - from)) - 1);
}

// Fills in code k, by following its prefixes back to a byte or to an earlier round.
__device__ inline u32 measure(Table& table, u32 k, u32 round_start) {
  u32 code = table.code[k], length = 1;
  for (; code >= FIRST_ENTRY + round_start; ++length) code = table.code[code - FIRST_ENTRY];
  if (code >= FIRST_ENTRY) length += table.length[code - FIRST_ENTRY];
  table.first[k] = code >= FIRST_ENTRY ? table.first[code - FIRST_ENTRY] : code;
  return table.length[k] = length;
}

// Writes a code's string backwards, from its end.
__device__ inline void spell(const Table& table, u32 code, u8* end) {
  for (; code >= FIRST_ENTRY; code = table.code[code - FIRST_ENTRY])
    *--end = table.first[code - FIRST_ENTRY + 1];
  *--end = code;
}

__device__ inline int decode(Bytes in, u8* out, int capacity) {
  __shared__ Table table;
  __shared__ u32 first_stop;
  if (read_code(in, 0, 0) != CLEAR) return REFUSED;
  i64 start = bits_before(1), written = 0;
  u32 round_start = 0;
  // Real streams give over a hundred bytes a round. One of little but Clears would hold the GPU.
  for (i64 rounds = 16 + capacity / 32; rounds > 0 && round_start < MOST_CODES; --rounds) {
    const u32 k = round_start + threadIdx.x, code = read_code(in, start, k);
    if (threadIdx.x == 0) first_stop = MOST_CODES;
    table.code[k] = code;
    __syncthreads();
    if (code == CLEAR || code == END || code >= FIRST_ENTRY + k) atomicMin(&first_stop, k);
    __syncthreads();
    const u32 stop = first_stop, stop_code = stop < MOST_CODES ? table.code[stop] : CLEAR;
    const u32 size = k < stop ? measure(table, k, round_start) : 0;
    const PrefixSum sum = prefix_sum(size);
    if (stop_code >= FIRST_ENTRY || written + sum.total > capacity) return REFUSED;
    if (size) spell(table, code, out + written + sum.before + size);
    written += sum.total;
    if (stop_code == END) return written;
    round_start += THREADS;
    if (stop < MOST_CODES) {
      start += bits_before(stop + 1), round_start = 0;
      __syncthreads();  // The table starts anew.
    }
  }
  return REFUSED;
}

extern "C" __global__ void __launch_bounds__(THREADS) decode_lzw(const Job job) {
  decode_stream(job, decode);
}
