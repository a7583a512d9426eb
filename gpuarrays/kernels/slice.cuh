// Goes before a kernel that is launched in slices, and shows it the whole grid.
//
// CUDA has no global offset. With the built-in names replaced, a kernel cannot forget to add one.

// The slice's first block, then the blocks of the whole grid.
__constant__ unsigned ga_slice[6];

__device__ inline uint3 ga_block_index() {
  return {blockIdx.x + ga_slice[0], blockIdx.y + ga_slice[1], blockIdx.z + ga_slice[2]};
}

__device__ inline dim3 ga_grid_size() { return dim3(ga_slice[3], ga_slice[4], ga_slice[5]); }

#define blockIdx ga_block_index()
#define gridDim ga_grid_size()
