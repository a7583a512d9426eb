// From a tile's pixels to the samples of its 8x8 blocks.
#pragma once
#include "job.cuh"
#include "../../ycbcr.cuh"

// The samples of a thread block's 8x8 blocks, four to a word. Those of luma come first, one for
// each thread, and then Cb and Cr of each MCU in turn.
constexpr int GROUP_MCUS = THREADS / LUMA_BLOCKS;
__shared__ u32 samples[BLOCK_EDGE][2][GROUP_MCUS * MCU_BLOCKS];

// Reads the pixels of one block of luma. Beyond the tile or the image, the nearest is repeated.
class BlockReader {
 public:
  __device__ BlockReader(const Job& job, u32 tile, int top, int left)
      : pixels_(job.pixels), blank_(job.blank), top_(top), last_pair_((job.height - 1) / 2 * 2) {
    const u32 down = (pixels_.height + job.height - 1) / job.height;
    const u32 across = (pixels_.width + job.width - 1) / job.width;
    const i64 tile_top = tile / across % down * job.height, tile_left = tile % across * job.width;
    pixels_.data += tile / across / down * pixels_.plane_step + tile_top * pixels_.row_step;
    last_row_ = min(job.height, pixels_.height - tile_top) - 1;
    const int last_column = min(job.width, pixels_.width - tile_left) - 1;
#pragma unroll
    for (int x = 0; x < BLOCK_EDGE; ++x)
      columns_[x] = (tile_left + min(left + x, last_column)) * pixels_.column_step;
  }

  __device__ bool has_read_only_blank() const { return !differences_; }

  __device__ void read_grey() {
#pragma unroll 2
    for (int y = 0; y < BLOCK_EDGE; ++y) {
      u32 words[2] = {};
#pragma unroll
      for (int x = 0; x < BLOCK_EDGE; ++x) words[x / 4] |= at(top_ + y, x, 0) << x % 4 * 8;
      samples[y][0][threadIdx.x] = words[0], samples[y][1][threadIdx.x] = words[1];
    }
  }

  // Also gives a quarter of each of the MCU's blocks of chroma.
  __device__ void read_colour() {
    const int mcu = threadIdx.x / LUMA_BLOCKS, slot = threadIdx.x % LUMA_BLOCKS;
#pragma unroll 1
    for (int y = 0; y < BLOCK_EDGE; y += 2) {
      // Below a tile, libjpeg repeats the last row of each component once it is downsampled.
      const int pair = min(top_ + y, last_pair_);
      u32 luma[2][2] = {}, chroma[2] = {};
#pragma unroll
      for (int x = 0; x < BLOCK_EDGE; x += 2) {
        const int bias = 1 + x / 2 % 2;  // Halves round down and up in turn.
        int cb = bias, cr = bias;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = pair + i / 2, column = x + i % 2;
          int ycbcr[3];
          rgb_to_ycbcr(at(row, column, 0), at(row, column, 1), at(row, column, 2), ycbcr);
          luma[i / 2][column / 4] |= u32(ycbcr[0]) << column % 4 * 8;
          cb += ycbcr[1], cr += ycbcr[2];
        }
        chroma[0] |= u32(cb) / 4 << x / 2 * 8, chroma[1] |= u32(cr) / 4 << x / 2 * 8;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        samples[y][i][threadIdx.x] = top_ + y > pair ? luma[1][i] : luma[0][i];
        samples[y + 1][i][threadIdx.x] = luma[1][i];
        samples[(slot / 2 * BLOCK_EDGE + y) / 2][slot % 2][THREADS + 2 * mcu + i] = chroma[i];
      }
    }
  }

 private:
  // The row is the tile's, and the column is the block's.
  __device__ u32 at(int row, int column, int sample) {
    const u8* line =
        pixels_.data + min(row, last_row_) * pixels_.row_step + sample * pixels_.sample_step;
    const u32 value = __ldg(line + columns_[column]);
    differences_ |= value ^ blank_;
    return value;
  }

  Pixels pixels_;
  int blank_, top_, last_pair_, last_row_;
  i64 columns_[BLOCK_EDGE];
  u32 differences_ = 0;
};
