// A batch of tiles, as every decoder receives it. `batch.py` fills these structs.
//
// Kernels run one row of thread blocks for each tile: blockIdx.x is the tile, and the gridDim.y
// blocks of that row share its work.
#pragma once
#include "../runtime/kernel.cuh"

struct Tile {
  i64 offset, length;    // Its bytes in Batch::data. The host has checked that they lie inside.
  i64 plane, top, left;  // Where its first pixel lands in Batch::out, or would if not cropped.
  i64 rows, columns;     // The part of it that lies in the image.
};

struct Batch {
  const u8* data;
  const Tile* tiles;
  i64 count;
  i64 tile_height, tile_width;
  i64 pixel_bytes;
  u8* out;  // (planes, height, width, pixel_bytes), contiguous.
  i64 height, width;
};

// The part of a tile that lands in the output, in the tile's own coordinates.
struct Window {
  i64 y0, y1, x0, x1;
};

__device__ inline Window window_of(const Batch& batch, const Tile& tile) {
  return {max(-tile.top, 0LL), min(tile.rows, batch.height - tile.top),
          max(-tile.left, 0LL), min(tile.columns, batch.width - tile.left)};
}

// Where the window's row `y` starts in the output.
__device__ inline u8* output_row(const Batch& batch, const Tile& tile, const Window& window,
                                 i64 y) {
  const i64 row = tile.plane * batch.height + tile.top + y;
  return batch.out + (row * batch.width + tile.left + window.x0) * batch.pixel_bytes;
}

// Calls visit(y) for this warp's share of the window's rows.
template <class Visit>
__device__ void for_each_row(const Window& window, Visit visit) {
  const i64 first = window.y0 + blockIdx.y * WARPS + threadIdx.x / WARP;
  for (i64 y = first; y < window.y1; y += gridDim.y * WARPS) visit(y);
}
