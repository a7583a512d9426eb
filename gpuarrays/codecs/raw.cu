// Copies uncompressed tiles into place, in this machine's byte order.
#include "bytes.cuh"
#include "tiles.cuh"

struct RawJob {
  Batch batch;
  i64 swap;  // XORed into each byte's index: 0, or a number's size less one to reverse it.
};

// The host has checked that each tile's bytes cover the pixels that are read.
extern "C" __global__ void __launch_bounds__(THREADS) place_tiles(const RawJob job) {
  const Batch& batch = job.batch;
  const Tile tile = batch.tiles[blockIdx.x];
  const Window window = window_of(batch, tile);
  const i64 row_bytes = (window.x1 - window.x0) * batch.pixel_bytes;
  for_each_row(window, [&](i64 y) {
    const u8* from =
        batch.data + tile.offset + (y * batch.tile_width + window.x0) * batch.pixel_bytes;
    u8* to = output_row(batch, tile, window, y);
    if (!job.swap) return copy_bytes(to, from, row_bytes);
    for (i64 i = threadIdx.x % WARP; i < row_bytes; i += WARP) to[i] = from[i ^ job.swap];
  });
}
