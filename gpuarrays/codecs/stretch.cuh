// Some bytes of a buffer: a row of the host's table of offsets and lengths.
#pragma once
#include "../runtime/kernel.cuh"

struct Stretch {
  i64 offset, length;  // The host has checked that it lies inside the buffer.
};
