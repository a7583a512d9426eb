// A thread for each sample: interpolates its row at the sample's position, and applies the window.
__global__ void resample(const short* spectra, const float* positions, const float* window,
                         float* fringes, int rows) {
  const int sample = blockIdx.x * blockDim.x + threadIdx.x;
  const size_t row = blockIdx.y * blockDim.y + threadIdx.y;
  if (sample >= SAMPLES || row >= rows) return;

  const int left = min(int(positions[sample]), SAMPLES - 2);
  const short* pair = spectra + row * SAMPLES + left;
  const float value = pair[0] + (positions[sample] - left) * (pair[1] - pair[0]);
  fringes[row * SAMPLES + sample] = window[sample] * value;
}
