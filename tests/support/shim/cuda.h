// Enough of CUDA to run the library's kernels, unchanged, on the host.
//
// Each thread of a block is a fibre that runs until it reaches a barrier. The order in which they
// take turns flips at every barrier, so that a missing one shows.
#include <ucontext.h>

#include <math.h>

#include <algorithm>
#include <cstring>
#include <utility>

#define __constant__ static const
#define __device__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)

using std::abs, std::max, std::min;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static uint2 threadIdx, blockIdx, gridDim;

namespace shim {

using Context = void* [5];

struct Fibre {
  Context context;
  bool done;
  char stack[64 << 10];
};

static Fibre fibres[SHIM_THREADS];
static Context scheduler;
static void (*body)();

// swapcontext makes a system call each time, which is too slow for all but a fibre's start.
[[gnu::noinline, gnu::no_sanitize_address]] static void jump(Context to) {
  __builtin_longjmp(to, 1);
}
[[gnu::noinline, gnu::no_sanitize_address]] static void hand_over(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void run_fibre() {
  for (;;) {
    hand_over(fibres[threadIdx.x].context, scheduler);
    body();
    fibres[threadIdx.x].done = true;
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] static void start(Fibre& fibre) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack, 0, sizeof fibre.stack};
  makecontext(&context, run_fibre, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void run_block() {
  for (Fibre& fibre : fibres) fibre.done = false;
  for (bool running = true, backwards = blockIdx.x % 2; running; backwards = !backwards) {
    running = false;
    for (int turn = 0; turn < SHIM_THREADS; ++turn) {
      threadIdx.x = backwards ? SHIM_THREADS - 1 - turn : turn;
      Fibre& fibre = fibres[threadIdx.x];
      if (!fibre.done) hand_over(scheduler, fibre.context);
      running |= !fibre.done;
    }
  }
}

// Returns false if the host's argument is not the size of the kernel's parameter.
template <class Job>
bool launch(void (*kernel)(Job), unsigned across, unsigned down, const void* job, size_t size) {
  static void (*current_kernel)(Job);
  static Job current_job;
  if (size != sizeof(Job)) return false;
  if (!body)
    for (threadIdx.x = 0; threadIdx.x < SHIM_THREADS; ++threadIdx.x) start(fibres[threadIdx.x]);
  current_kernel = kernel;
  std::memcpy(&current_job, job, size);
  body = [] { current_kernel(current_job); };
  gridDim = {across, down};
  for (blockIdx.x = 0; blockIdx.x < across; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < down; ++blockIdx.y) run_block();
  return true;
}

}  // namespace shim

static inline void __syncthreads() {
  shim::hand_over(shim::fibres[threadIdx.x].context, shim::scheduler);
}

// A warp's threads reach as many barriers as each other, so they stay in step.
static inline void __syncwarp() { __syncthreads(); }

// Each thread runs alone, as it may in a warp that has diverged.
static inline unsigned __activemask() { return 1u << threadIdx.x % 32; }
static inline int __any_sync(unsigned, int vote) { return vote; }
static inline int __all_sync(unsigned, int vote) { return vote; }

static inline int __syncthreads_or(int vote) {
  static bool any;
  any = false;
  __syncthreads();
  any |= vote != 0;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

// Only for calls that the whole block makes together.
static inline unsigned __shfl_up_sync(unsigned, unsigned value, unsigned distance) {
  static unsigned values[SHIM_THREADS];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x % 32 >= distance) value = values[threadIdx.x - distance];
  __syncthreads();
  return value;
}

// Only for calls that the whole block makes together.
static inline unsigned __ballot_sync(unsigned, int vote) {
  static bool votes[SHIM_THREADS];
  votes[threadIdx.x] = vote;
  __syncthreads();
  unsigned word = 0;
  for (int n = 0; n < 32; ++n) word |= unsigned{votes[threadIdx.x / 32 * 32 + n]} << n;
  __syncthreads();
  return word;
}

static inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << shift % 32 >> 32;
}

static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}

static inline unsigned __brev(unsigned word) {
  word = (word & 0x55555555) << 1 | (word >> 1 & 0x55555555);
  word = (word & 0x33333333) << 2 | (word >> 2 & 0x33333333);
  return __builtin_bswap32((word & 0x0F0F0F0F) << 4 | (word >> 4 & 0x0F0F0F0F));
}
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
static inline int __clz(unsigned word) { return word ? __builtin_clz(word) : 32; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
static inline int __ffs(int word) { return __builtin_ffs(word); }
static inline int __ffsll(long long word) { return __builtin_ffsll(word); }
static inline int __popc(unsigned word) { return __builtin_popcount(word); }

template <class Half, bool LARGEST>
static inline unsigned pick_halves(unsigned a, unsigned b) {
  const auto pick = [](Half a, Half b) { return (LARGEST ? max(a, b) : min(a, b)) & 0xFFFFu; };
  return pick(a >> 16, b >> 16) << 16 | pick(a, b);
}
constexpr auto __vmaxs2 = pick_halves<short, true>, __vmaxu2 = pick_halves<unsigned short, true>;
constexpr auto __vmins2 = pick_halves<short, false>, __vminu2 = pick_halves<unsigned short, false>;

template <class T>
static inline T __ldg(const T* at) { return *at; }

static inline size_t __cvta_generic_to_global(const void* at) { return size_t(at); }
static inline void* __cvta_global_to_generic(size_t at) { return (void*)at; }

static inline float __uint_as_float(unsigned word) { return __builtin_bit_cast(float, word); }
static inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static inline int __float2int_rn(float value) { return rint(std::clamp<double>(value, -2e9, 2e9)); }

// Nothing is fused with these, because of -ffp-contract=off.
static inline float __fmul_rn(float a, float b) { return a * b; }
static inline double __dmul_rn(double a, double b) { return a * b; }

template <class T>
static inline T atomicMin(T* at, std::common_type_t<T> value) {
  return std::exchange(*at, min(*at, value));
}
template <class T>
static inline void atomicMax(T* at, std::common_type_t<T> value) { *at = max(*at, value); }
static inline unsigned atomicOr(unsigned* at, unsigned value) {
  return std::exchange(*at, *at | value);
}
static inline unsigned atomicExch(unsigned* at, unsigned value) { return std::exchange(*at, value); }
static inline void atomicXor(unsigned* at, unsigned value) { *at ^= value; }
template <class T>
static inline T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
static inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  const unsigned found = *at;
  if (found == expected) *at = value;
  return found;
}
