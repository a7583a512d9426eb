// Puts stretches of bytes together. A warp copies each.
#include "bytes.cuh"

struct Piece {
  i64 from, length, to;
};

struct SpliceJob {
  const u8* stored;
  i64 stored_size;
  const u8* added;  // Counts as if it followed `stored`.
  const Piece* pieces;
  i64 count;
  u8* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) splice_pieces(const SpliceJob job) {
  const i64 number = (i64{blockIdx.x} * THREADS + threadIdx.x) / WARP;
  if (number >= job.count) return;
  const Piece piece = job.pieces[number];
  const i64 beyond = piece.from - job.stored_size;
  copy_bytes(job.out + piece.to, beyond < 0 ? job.stored + piece.from : job.added + beyond,
             piece.length);
}
