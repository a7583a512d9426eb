// LZ4's block format. The leader reads the sequences, and all threads write them.
#include "blosc.cuh"

// The leader mostly waits, so a multiprocessor should hold many thread blocks. Turing holds eight.
#if __CUDA_ARCH__ == 750
constexpr int RESIDENT = 8;
#else
constexpr int RESIDENT = 10;
#endif

// The format keeps matches away from the end of a block.
constexpr int LAST_LITERALS = 5, LAST_MATCH = 12;

// A block that gives exactly `size` bytes.
__device__ inline int decode_block(Bytes in, u8* out, int size) {
  if (!size) return REFUSED;
  u32 at = 0;
  // It gives up on a length that is too long for the block, which the caller then refuses.
  const auto extended = [&](int length) {
    for (bool more = length == 15; more && length <= size; length += in[at++]) more = in[at] == 255;
    return length;
  };
  int written = 0;
  do {
    const int count = by_leader([&] {
      int end = written;
      for (int n = 0; n < SEQUENCES; ++n) {
        const u32 token = in[at++];
        const int literals = extended(token / 16), shift = at - end, match = end + literals;
        at += literals;
        if (at + 2 > in.size) {
          sequences[n] = {match, match, shift, 0};
          return at == in.size && match == size ? n + 1 : 0;
        }
        const u32 distance = in.data[at] | in.data[at + 1] << 8;
        at += 2;
        end = match + 4 + extended(token % 16);
        if (match > size - LAST_MATCH || end > size - LAST_LITERALS) return 0;
        sequences[n] = {match, end, shift, distance};
      }
      return SEQUENCES;
    });
    written = count ? write_sequences(count, in.data, out, written) : REFUSED;
  } while (written != REFUSED && written < size);
  return written;
}

// As numcodecs writes it: the size, and then one block.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode_lz4(const Job job) {
  decode_stream(job, [](Bytes in, u8* out, int capacity) {
    return in.word(0) <= u32(capacity) ? decode_block(in.after(4), out, in.word(0)) : REFUSED;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) decode_blosc_lz4(const Job job) {
  decode_blosc(job, BLOSC_LZ4, decode_block);
}
