// Stage 4: writes the codes into each tile's scan. One thread for each 8x8 block, which first adds
// up its bits, so that all know where they start.
#include "job.cuh"
#include "../../prefix_sum.cuh"

// Adds bits to words of zeros, which it may share with other writers.
class BitWriter {
 public:
  __device__ BitWriter(u32* words, u64 position)
      : word_(words + position / 32), held_(position % 32) {}

  // Fewer than 32 bits.
  __device__ void write(u32 bits, int count) {
    bits_ = bits_ << count | bits;
    held_ += count;
    if (held_ >= 32) held_ -= 32, atomicOr(word_++, u32(bits_ >> held_));
  }
  __device__ void flush() {
    if (held_) atomicOr(word_, u32(bits_) << (32 - held_));
  }

 private:
  u32* word_;
  int held_;
  u64 bits_ = 0;
};

extern "C" __global__ void __launch_bounds__(THREADS) write_scans(const Job job) {
  __shared__ Code codes[TABLES * SYMBOLS];
  if (!job.is_kept[blockIdx.x]) return;
  for (int i = threadIdx.x; i < TABLES * SYMBOLS; i += THREADS)
    codes[i] = job.codings[blockIdx.x].codes[i];
  __syncthreads();

  u64 position = job.parts[job.part()].first_bit;
  for (u32 first = job.first_block(); first < job.end_block(); first += THREADS) {
    const u32 block = first + threadIdx.x;
    u32 bits = 0;
    if (block < job.end_block())
      job.for_each_token(block, [&](int index, Token) { bits += codes[index].length(); });
    const PrefixSum sum = prefix_sum(bits);
    if (block < job.end_block()) {
      BitWriter writer(job.scan(), position + sum.before);
      job.for_each_token(block, [&](int index, Token token) {
        const Code code = codes[index];
        writer.write(code.bits() | token.bits(), code.length());
      });
      writer.flush();
    }
    position += sum.total;
  }
}
