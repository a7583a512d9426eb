// Stage 6: puts a CRC32C in the room after each stream. One thread block for each tile.
#include "job.cuh"
#include "../../checksums.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) append_checksums(const Job job) {
  if (!job.is_kept[blockIdx.x]) return;
  const i64* offsets = job.offsets + blockIdx.x * job.part_count;
  const i64 start = offsets[0], end = offsets[job.part_count] - job.checksum_bytes;
  const u32 sum = Crc32c::of(job.out + start, end - start);
  if (threadIdx.x < job.checksum_bytes) job.out[end + threadIdx.x] = sum >> 8 * threadIdx.x;
}
