// From a tile's pixels to the samples of its 8x8 blocks.
#pragma once
#include "job.cuh"
#include "../../ycbcr.cuh"

// The samples of a thread block's 8x8 blocks, four to a word. Those of luma come first, one for
// each thread, and then Cb and Cr of each MCU in turn.
constexpr int GROUP_MCUS = THREADS / LUMA_BLOCKS;
__shared__ u32 samples[BLOCK_EDGE][2][GROUP_MCUS * MCU_BLOCKS];

// Eight pixels of a row, as the bytes of each channel.
struct Row {
  u32 words[MAX_COMPONENTS][2];

  __device__ int at(int x, int channel) const { return words[channel][x / 4] >> x % 4 * 8 & 0xFF; }
};

class TileReader {
 public:
  __device__ TileReader(const Job& job, u32 tile) : pixels_(job.pixels), blank_(job.blank) {
    const u32 down = (pixels_.height + job.height - 1) / job.height;
    const u32 across = (pixels_.width + job.width - 1) / job.width;
    const i64 top = tile / across % down * job.height, left = tile % across * job.width;
    pixels_.data += tile / across / down * pixels_.plane_step;
    pixels_.data += top * pixels_.row_step + left * pixels_.column_step;
    last_row_ = min(job.height, pixels_.height - top) - 1;
    last_column_ = min(job.width, pixels_.width - left) - 1;
    last_pair_ = (job.height - 1) / 2 * 2;
  }

  // Whether all that this thread has read is blank.
  __device__ bool is_blank() const { return blank_ >= 0 && !differences_; }

  __device__ void read_grey(int top, int left) {
    for (int y = 0; y < BLOCK_EDGE; ++y) {
      const Row row = read_row<1>(top + y, left);
      for (int half = 0; half < 2; ++half) samples[y][half][threadIdx.x] = row.words[0][half];
    }
  }

  // Gives this thread's block of luma, and a quarter of each of its MCU's blocks of chroma.
  __device__ void read_colour(int top, int left) {
    const int mcu = threadIdx.x / LUMA_BLOCKS, slot = threadIdx.x % LUMA_BLOCKS;
#pragma unroll 1
    for (int y = 0; y < BLOCK_EDGE; y += 2) {
      // Below a tile, libjpeg repeats the last row of each component once it is downsampled.
      const int pair = min(top + y, last_pair_);
      const Row rows[] = {read_row<3>(pair, left), read_row<3>(pair + 1, left)};
      u32 luma[2][2] = {}, chroma[2] = {};
#pragma unroll
      for (int x = 0; x < BLOCK_EDGE; x += 2) {
        const int bias = 1 + x / 2 % 2;  // Halves round down and up in turn.
        int cb = bias, cr = bias;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Row& row = rows[i / 2];
          const int column = x + i % 2;
          int ycbcr[3];
          rgb_to_ycbcr(row.at(column, 0), row.at(column, 1), row.at(column, 2), ycbcr);
          luma[i / 2][column / 4] |= u32(ycbcr[0]) << column % 4 * 8;
          cb += ycbcr[1], cr += ycbcr[2];
        }
        chroma[0] |= u32(cb) / 4 << x / 2 * 8, chroma[1] |= u32(cr) / 4 << x / 2 * 8;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        samples[y][i][threadIdx.x] = top + y > pair ? luma[1][i] : luma[0][i];
        samples[y + 1][i][threadIdx.x] = luma[1][i];
        samples[(slot / 2 * BLOCK_EDGE + y) / 2][slot % 2][THREADS + 2 * mcu + i] = chroma[i];
      }
    }
  }

 private:
  // Beyond the tile or the image, the nearest pixel is repeated.
  template <int CHANNELS>
  __device__ Row read_row(int y, int left) {
    const i64 column_step = pixels_.column_step, sample_step = pixels_.sample_step;
    const u8* from = pixels_.data + min(y, last_row_) * pixels_.row_step;
    from += min(left, last_column_) * column_step;
    const bool in_words = left + BLOCK_EDGE - 1 <= last_column_ && u64(from) % 8 == 0;
    Row row = {};
    if (in_words && column_step == 1 && (CHANNELS == 1 || sample_step % 8 == 0)) {
#pragma unroll
      for (int c = 0; c < CHANNELS; ++c) {
        const uint2 plane = __ldg(reinterpret_cast<const uint2*>(from + c * sample_step));
        row.words[c][0] = plane.x, row.words[c][1] = plane.y;
      }
    } else if (in_words && CHANNELS == 3 && column_step == 3 && sample_step == 1) {
      const uint2* pairs = reinterpret_cast<const uint2*>(from);
      const uint2 a = __ldg(pairs), b = __ldg(pairs + 1), c = __ldg(pairs + 2);
      separate(a.x, a.y, b.x, row, 0), separate(b.y, c.x, c.y, row, 1);
    } else {
#pragma unroll
      for (int x = 0; x < BLOCK_EDGE; from += left + x++ < last_column_ ? column_step : 0)
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c)
          row.words[c][x / 4] |= u32(__ldg(from + c * sample_step)) << x % 4 * 8;
    }
#pragma unroll
    for (int i = 0; i < 2 * CHANNELS; ++i)
      differences_ |= row.words[i / 2][i % 2] ^ u32(blank_) * 0x01010101;
    return row;
  }

  // Four interleaved pixels become half of a row.
  __device__ static void separate(u32 first, u32 second, u32 third, Row& row, int half) {
    row.words[0][half] = __byte_perm(__byte_perm(first, second, 0x0630), third, 0x5210);
    row.words[1][half] = __byte_perm(__byte_perm(first, second, 0x0741), third, 0x6210);
    row.words[2][half] = __byte_perm(__byte_perm(first, second, 0x0052), third, 0x7410);
  }

  Pixels pixels_;
  int blank_, last_row_, last_column_, last_pair_;
  u32 differences_ = 0;
};
