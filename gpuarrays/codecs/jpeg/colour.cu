// Stage 5: upsamples chroma, converts to RGB and writes the pixels that the output has room for.
// One warp for each row. The rounding is that of libjpeg's default "fancy" upsampling.
#include "job.cuh"

constexpr int FRACTION_BITS = 16;
constexpr int NO_COLOUR = 128;

__device__ constexpr int fixed(double x) { return int(x * (1 << FRACTION_BITS) + 0.5); }
__device__ inline int rounded(int x) { return (x + fixed(0.5)) >> FRACTION_BITS; }
__device__ inline u8 clamped(int x) { return min(max(x, 0), 255); }

// The two samples of a halved axis between which pixel `i` lies. They weigh 3 and 1.
struct Neighbours {
  int near, far;

  __device__ Neighbours(int i, int pixels)
      : near(i / 2), far(min(max(i % 2 ? near + 1 : near - 1, 0), (pixels - 1) / 2)) {}
};

// One output row's view of the chroma planes.
class ChromaRow {
 public:
  __device__ ChromaRow(const Frame& frame, int y, i64 pitch)
      : width_(frame.width), h_(frame.h), v_(frame.v) {
    const Neighbours rows(y, frame.height);
    near_ = (v_ == 2 ? rows.near : y) * pitch;
    far_ = rows.far * pitch;
  }

  __device__ int at(const u8* plane, int x) const {
    const u8* near = plane + near_;
    if (h_ == 1) return near[x];
    const Neighbours columns(x, width_);
    if (width_ <= 4) return near[columns.near];  // libjpeg interpolates from three samples up.
    const int along_near = 3 * near[columns.near] + near[columns.far];
    // Halves round down and up in turn, so that the image keeps its mean.
    if (v_ == 1) return (along_near + 1 + x % 2) >> 2;
    const u8* far = plane + far_;
    return (3 * along_near + 3 * far[columns.near] + far[columns.far] + 8 - x % 2) >> 4;
  }

 private:
  int width_, h_, v_;
  i64 near_, far_;
};

__device__ inline void write_rgb(u8* to, int luma, int cb, int cr) {
  cb -= NO_COLOUR;
  cr -= NO_COLOUR;
  to[0] = clamped(luma + rounded(fixed(1.40200) * cr));
  to[1] = clamped(luma + rounded(-fixed(0.34414) * cb - fixed(0.71414) * cr));
  to[2] = clamped(luma + rounded(fixed(1.77200) * cb));
}

extern "C" __global__ void __launch_bounds__(THREADS) write_pixels(const Job job) {
  if (job.has_failed()) return;
  const Frame frame = job.frames[blockIdx.x];
  const Tile tile = job.batch.tiles[blockIdx.x];
  const Window window = window_of(job.batch, tile);
  const int x0 = window.x0, x1 = window.x1;
  for_each_row(window, [&](i64 y) {
    const u8* first = job.plane(0) + y * job.plane_width;
    u8* row = output_row(job.batch, tile, window, y);
    if (frame.components == 1) {
      for (int x = x0 + threadIdx.x % WARP; x < x1; x += WARP) row[x - x0] = first[x];
      return;
    }
    const ChromaRow chroma(frame, y, job.plane_width);
    for (int x = x0 + threadIdx.x % WARP; x < x1; x += WARP) {
      const int second = chroma.at(job.plane(1), x), third = chroma.at(job.plane(2), x);
      u8* to = row + 3 * (x - x0);
      if (frame.ycbcr)
        write_rgb(to, first[x], second, third);
      else
        to[0] = first[x], to[1] = second, to[2] = third;
    }
  });
}
