// This network has a file of its own, since it takes twice as long to compile as the others.
#include "network.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) median_49(const Job job) { median<49>(job); }
