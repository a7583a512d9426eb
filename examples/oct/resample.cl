// A thread for each sample: interpolates its row at the sample's position, and applies the window.
// reikna transforms only complex arrays, so that is what this writes.
kernel void resample(global const short* spectra, global const float* positions,
                     global const float* window, global float2* fringes) {
  const int sample = get_global_id(0);
  const size_t row = get_global_id(1);

  const int left = min((int)positions[sample], SAMPLES - 2);
  global const short* pair = spectra + row * SAMPLES + left;
  const float value = pair[0] + (positions[sample] - left) * (pair[1] - pair[0]);
  fringes[row * SAMPLES + sample] = (float2)(window[sample] * value, 0);
}
