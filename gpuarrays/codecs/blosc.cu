// Puts streams into Blosc frames. blockIdx.x is the frame, which gridDim.y blocks share.
#include "../runtime/kernel.cuh"

constexpr int HEADER = 24;

struct Frame {
  i64 from, length;  // Of its stream.
  i64 to;
  u8 header[HEADER];
};

struct FrameJob {
  const u8* streams;
  const Frame* frames;
  u8* out;
};

extern "C" __global__ void __launch_bounds__(THREADS) frame_streams(const FrameJob job) {
  const Frame& frame = job.frames[blockIdx.x];
  const u8* stream = job.streams + frame.from;
  u8* out = job.out + frame.to;
  const i64 first = blockIdx.y * THREADS + threadIdx.x, length = frame.length;
  if (first < HEADER) out[first] = frame.header[first];
  for (i64 i = first; i < length; i += gridDim.y * THREADS) out[HEADER + i] = stream[i];
}
