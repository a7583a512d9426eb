// Stage 5: makes each scan a whole stream, with a zero stuffed after every byte that looks like a
// marker. Each part takes an equal share of the scan's words, one word to a thread. The first
// kernel measures the shares, so that the second can lay the streams end to end.
#include "job.cuh"
#include "../../prefix_sum.cuh"

constexpr int MARKER_BYTES = 2;

struct Share {
  const u32* words;
  i64 bytes;

  __device__ explicit Share(const Job& job) {
    const i64 all = job.codings[blockIdx.x].scan_bytes;
    const i64 each = (all + 4 * gridDim.y - 1) / (4 * gridDim.y), first = each * blockIdx.y;
    words = job.scan() + first;
    bytes = max(0ll, min(4 * each, all - 4 * first));
  }

  // The bytes that follow the scan in its last word are zeros.
  __device__ u32 word_at(i64 byte) const { return byte < bytes ? words[byte / 4] : 0; }
};

// How many of a word's bytes are all ones.
__device__ inline int count_prefixes(u32 word) {
  return __popc(((word & 0x7F7F7F7F) + 0x01010101) & word & 0x80808080);
}

// A thread block copies `count` bytes, and returns their end.
__device__ inline u8* append(u8* to, const u8* from, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) to[i] = from[i];
  return to + count;
}

extern "C" __global__ void __launch_bounds__(THREADS) measure_streams(const Job job) {
  i64 length = 0;
  if (job.is_kept[blockIdx.x]) {
    const Share share(job);
    u32 zeros = 0;
    for (i64 byte = 4 * threadIdx.x; byte < share.bytes; byte += 4 * THREADS)
      zeros += count_prefixes(share.word_at(byte));
    length = share.bytes + prefix_sum(zeros).total;
    const int header_bytes = job.header.frame_bytes + job.header.scan_bytes;
    if (blockIdx.y == 0) length += header_bytes + job.codings[blockIdx.x].segment_bytes;
    if (blockIdx.y + 1 == gridDim.y) length += MARKER_BYTES + job.checksum_bytes;
  }
  if (threadIdx.x == 0) job.lengths[job.part()] = length;
}

extern "C" __global__ void __launch_bounds__(THREADS) write_streams(const Job job) {
  if (!job.is_kept[blockIdx.x]) return;
  u8* to = job.out + job.offsets[job.part()];
  if (blockIdx.y == 0) {
    const Header& header = job.header;
    const Coding& coding = job.codings[blockIdx.x];
    to = append(to, header.bytes, header.frame_bytes);
    to = append(to, coding.segments, coding.segment_bytes);
    to = append(to, header.bytes + header.frame_bytes, header.scan_bytes);
  }

  const Share share(job);
  for (i64 first = 0; first < share.bytes; first += 4 * THREADS) {
    const i64 byte = first + 4 * threadIdx.x;
    const u32 word = share.word_at(byte);
    const int count = max(0ll, min(4ll, share.bytes - byte));
    const PrefixSum sum = prefix_sum(count + count_prefixes(word));
    u8* own = to + sum.before;
    for (int i = 0; i < count; ++i) {
      const u8 value = word >> (24 - 8 * i);
      *own++ = value;
      if (value == MARKER_PREFIX) *own++ = STUFFED;
    }
    to += sum.total;
  }
  if (blockIdx.y + 1 == gridDim.y && threadIdx.x == 0) to[0] = MARKER_PREFIX, to[1] = EOI;
}
