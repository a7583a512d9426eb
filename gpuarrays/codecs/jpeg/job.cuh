// What the five stages of the JPEG decoder share. `device.py` fills Job and explains the stages.
#pragma once
#include "format.cuh"
#include "../stretch.cuh"
#include "../tiles.cuh"

// What became of a tile. Later stages skip a tile that is not DECODED. `device.py` has the same list.
enum Status : int {
  DECODED,
  // Left to the host decoder, which either reads the stream or names its fault.
  UNEXPECTED_HEADER,
  NOT_BASELINE,
  RARE_LAYOUT,
  UNEXPECTED_MARKER,
  SPARE_DATA,
  OUT_OF_RANGE,
  // Certainly damaged.
  BAD_CODE,
  TRUNCATED,
};

// Tables stay where the file has them. These point at definitions that have been checked.
struct Component {
  const u8* quantisation;  // The precision byte, then 64 values in zigzag order.
  const u8* dc;            // 16 counts of codes by length, then the symbols.
  const u8* ac;
};

struct Frame {
  Component component[MAX_COMPONENTS];
  int components;
  int codings;  // How many of them have Huffman tables of their own. The rest use the last one's.
  int width, height;
  int h, v;  // The first component's blocks across and down in an MCU. The others have one.
  int mcus_across, mcus;
  int restart_interval;  // In MCUs, or 0.
  bool ycbcr;
  u32* scan;       // In Job::scans, where the tile has more words than its bytes fill.
  u32 scan_start;  // Where the entropy-coded data starts in the tile.
  u32 bits;        // Its length once unstuffed.

  __device__ int blocks_per_mcu() const { return h * v + components - 1; }
  __device__ u32 blocks() const { return mcus * blocks_per_mcu(); }
  __device__ int intervals() const {
    return restart_interval ? (mcus + restart_interval - 1) / restart_interval : 1;
  }
};
static_assert(sizeof(Frame) == 128, "_FRAME_BYTES in device.py");

// All that is needed to decode one 8x8 block on its own.
struct alignas(8) BlockStart {
  u32 bit;  // Of its first AC code.
  u32 dc;   // Quantised, in two's complement.
};

// It follows the batch's tiles. A Stretch for each tile follows it, or one for all, and then the
// segments to read before the tiles: DQT and DHT, or all if they are bare.
struct Extras {
  u64 scan_words;  // How much of Job::scans is taken.
};

struct Job {
  Batch batch;
  i64 shares_tables;
  i64 container_says_ycbcr;
  i64 bare;  // Whether each tile is one restart interval, with no header of its own.
  i64 plane_height, plane_width;  // The tile's size, rounded up to whole MCUs.
  int* status;
  Frame* frames;
  u32* scans;
  u32* restarts;  // Bare tiles have none.
  BlockStart* starts;
  u8* planes;

  __device__ i64 plane_size() const { return plane_height * plane_width; }
  __device__ i64 plane_blocks() const { return plane_size() / BLOCK_SIZE; }

  // The scratch space of this thread block's tile.
  __device__ u32* restart_bits() const { return restarts + blockIdx.x * plane_blocks(); }
  __device__ BlockStart* block_starts() const {
    return starts + blockIdx.x * batch.pixel_bytes * plane_blocks();
  }
  __device__ u8* plane(int component) const {
    return planes + (blockIdx.x * batch.pixel_bytes + component) * plane_size();
  }

  // The same answer for the whole thread block, even while another block reports a fault.
  __device__ bool has_failed() const { return __syncthreads_or(status[blockIdx.x] != DECODED); }
  __device__ void fail(Status why) const { atomicMax(status + blockIdx.x, why); }
};
