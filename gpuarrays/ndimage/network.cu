// The networks for windows of up to 5 x 5.
#include "network.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) median_9(const Job job) { median<9>(job); }
extern "C" __global__ void __launch_bounds__(THREADS) median_25(const Job job) { median<25>(job); }
