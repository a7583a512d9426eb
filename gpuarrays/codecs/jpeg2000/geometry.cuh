// How a component divides into resolutions, subbands, precincts and code-blocks (B.5 to B.7).
// Every one of these grids starts at zero, since streams with an offset are left to the host.
#pragma once
#include "job.cuh"

constexpr int WHOLE_PRECINCT = 0xFF;

struct Band {
  Orientation orientation;
  Pair corner;  // In the component's plane of subbands.
  Pair size;
  Pair blocks;

  __device__ int count() const { return blocks.x * blocks.y; }
};

struct Resolution {
  int number;  // 0 is the smallest.
  Pair size;
  Pair precincts;
  // Exponents: of a precinct's samples, of a code-block's, and of the code-blocks in a precinct.
  Pair precinct, block, span;

  __device__ Resolution(const Component& component, int number) : number(number) {
    const int sizes = component.precinct_sizes ? component.precinct_sizes[number] : WHOLE_PRECINCT;
    size = component.size_after(component.levels - number);
    precinct = {sizes % 16, sizes / 16};
    precincts = ceil_shift(size, precinct);
    const Pair in_band = {precinct.x - (number > 0), precinct.y - (number > 0)};
    block = {min(component.block.x, in_band.x), min(component.block.y, in_band.y)};
    span = {in_band.x - block.x, in_band.y - block.y};
  }

  __device__ int bands() const { return number ? 3 : 1; }

  __device__ Band band(int index) const {
    if (!number) return {LL, {0, 0}, size, ceil_shift(size, block)};
    const Orientation orientation = Orientation(HL + index);
    const Pair low = ceil_shift(size, {1, 1});
    const Pair corner = {orientation & HL ? low.x : 0, orientation & LH ? low.y : 0};
    const Pair extent = {corner.x ? size.x - low.x : low.x, corner.y ? size.y - low.y : low.y};
    return {orientation, corner, extent, ceil_shift(extent, block)};
  }
};
