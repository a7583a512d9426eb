// Stage 3: the coding passes (Annex D), from the bytes of each code-block to its signs and bit
// planes. One thread for each code-block, over all those of the batch.
#include "neighbours.cuh"

enum Field { SIGNIFICANT, NEGATIVE, PROPAGATED, REFINED, FIELDS };
constexpr int MAX_ACROSS = MAX_BLOCK_EDGE / GROUP_WIDTH;
constexpr int STATE_MASKS = MAX_BLOCK_EDGE / STRIPE_HEIGHT * MAX_ACROSS * FIELDS;
static_assert(STATE_MASKS * sizeof(Mask) == 4096, "_STATE_BYTES in device.py");

// What is known of a code-block: for each group a mask of each field, with nothing around it.
// Threads interleave theirs, since a warp is at the same group of all its blocks.
struct State {
  Mask* masks;
  int threads;
  int stripes, across;

  __device__ Mask& at(Field field, int stripe, int group) const {
    return masks[((stripe * MAX_ACROSS + group) * FIELDS + field) * threads];
  }

  // With the rows above and below.
  __device__ Mask tall(Field field, int stripe, int group) const {
    if (group >= across) return 0;
    const Mask above = stripe > 0 ? at(field, stripe - 1, group) : 0;
    const Mask below = stripe + 1 < stripes ? at(field, stripe + 1, group) : 0;
    return at(field, stripe, group) | (above >> STRIPE_HEIGHT & ROW_ABOVE) |
           (below << STRIPE_HEIGHT & ROW_ABOVE << (COLUMN - 1));
  }
};

// One field of a group and all around it, which slides along a stripe.
struct Slider {
  Mask mask, ahead;

  __device__ void move_to(const State& state, Field field, int stripe, int group) {
    constexpr int WIDTH = GROUP_WIDTH * COLUMN;
    const Mask own = group ? ahead : state.tall(field, stripe, 0);
    const Mask behind = group ? (mask >> WIDTH) % (1 << COLUMN) : 0;
    ahead = state.tall(field, stripe, group + 1);
    mask = behind | own | ahead << WIDTH;
  }
};

class BlockDecoder {
 public:
  __device__ BlockDecoder(const CodeBlock& block, const State& state, MqTables& tables,
                          const ZeroContexts& zero_contexts)
      : mq(tables, block.first),
        zero_contexts(zero_contexts),
        state(state),
        width(block.width),
        height(block.height),
        orientation(block.orientation) {}

  // `words` have to be zero.
  __device__ void decode(int passes, u32* words) {
    for_each_group([&](int) {
      for (int field = 0; field < FIELDS; ++field) own(Field(field)) = 0;
    });
    for (int pass = 0; pass < passes; ++pass) {
      u32* plane = words + (1 + plane_of(pass)) * state.stripes * state.across;
      if (type_of(pass) == SIGNIFICANCE)
        run<SIGNIFICANCE>(plane);
      else if (type_of(pass) == REFINEMENT)
        run<REFINEMENT>(plane);
      else
        run<CLEANUP>(plane);
    }
    for_each_group([&](int index) { words[index] = squeeze(own(NEGATIVE)); });
  }

 private:
  MqDecoder mq;
  const ZeroContexts& zero_contexts;
  const State state;
  const int width, height;
  const Orientation orientation;
  int stripe, group;
  Slider significant = {}, negative = {};

  __device__ Mask& own(Field field) const { return state.at(field, stripe, group); }

  template <class Visit>
  __device__ void for_each_group(Visit visit) {
    for (stripe = 0; stripe < state.stripes; ++stripe)
      for (group = 0; group < state.across; ++group) visit(stripe * state.across + group);
  }

  template <Pass PASS>
  __device__ void run(u32* plane) {
    for_each_group([&](int index) {
      const Mask all = inside(width - group * GROUP_WIDTH, height - stripe * STRIPE_HEIGHT);
      significant.move_to(state, SIGNIFICANT, stripe, group);
      const Mask before = significant.mask;
      Mask ones;
      if constexpr (PASS == REFINEMENT) {
        ones = refine(all & before & ~own(PROPAGATED));
      } else {
        negative.move_to(state, NEGATIVE, stripe, group);
        if constexpr (PASS == SIGNIFICANCE)
          own(PROPAGATED) = propagate(all & ~before);
        else
          clean_up(all & ~before & ~own(PROPAGATED));
        if ((ones = significant.mask ^ before)) {
          own(SIGNIFICANT) = significant.mask & all;
          own(NEGATIVE) = negative.mask & all;
        }
      }
      // No other thread has this word, but an atomic operation need not be waited for.
      if (ones) atomicOr(plane + index, squeeze(ones));
    });
  }

  // D.3.1. Returns the coefficients that it coded.
  __device__ Mask propagate(Mask insignificant) {
    Mask coded = 0;
    for (Mask todo = insignificant & next_to(significant.mask); todo;) {
      const int at = first_of(todo);
      coded |= 1ull << at;
      todo &= todo - 1;
      if (mq.decode(zero_contexts.of(orientation, significant.mask, at))) {
        decode_sign(at);
        todo |= insignificant & later_next_to(at);
      }
    }
    return coded;
  }

  // D.3.3. Returns the coefficients whose bit is set.
  __device__ Mask refine(Mask todo) {
    if (!todo) return 0;
    const Mask refined = own(REFINED), crowded = next_to(significant.mask);
    own(REFINED) = todo;
    Mask ones = 0;
    for (; todo; todo &= todo - 1) {
      const Mask bit = todo & -todo;
      const int first = FIRST_REFINEMENT_CONTEXT + bool(crowded & bit);
      if (mq.decode(refined & bit ? REFINEMENT_CONTEXT : first)) ones |= bit;
    }
    return ones;
  }

  // D.3.4.
  __device__ void clean_up(Mask todo) {
    while (todo) {
      int at = first_of(todo);
      const bool as_run =
          (todo >> at & WHOLE_COLUMN) == WHOLE_COLUMN && is_quiet(significant.mask, at);
      const int alone = zero_contexts.of(orientation, significant.mask, at);
      const bool found = mq.decode(as_run ? RUN_CONTEXT : alone);
      if (as_run && found) {
        at += 2 * mq.decode(UNIFORM_CONTEXT);
        at += mq.decode(UNIFORM_CONTEXT);
      } else if (as_run) {
        at += STRIPE_HEIGHT - 1;
      }
      if (found) decode_sign(at);
      todo &= ~1ull << at;
    }
  }

  // D.3.2.
  __device__ void decode_sign(int at) {
    const int hint = sign_hint(significant.mask, negative.mask, at);
    negative.mask |= Mask(mq.decode(SIGN_CONTEXT + abs(hint)) ^ (hint < 0)) << at;
    significant.mask |= 1ull << at;
  }
};

// Thread blocks take code-blocks from the queue until it is empty.
extern "C" __global__ void __launch_bounds__(THREADS) decode_blocks(const Job job) {
  __shared__ MqTables tables;
  __shared__ ZeroContexts zero_contexts;
  __shared__ u64 taken;
  tables.fill();
  zero_contexts.fill();
  const int lane = threadIdx.x % WARP, threads = job.lanes * WARPS;
  const int thread = threadIdx.x / WARP * job.lanes + lane;
  Mask* masks = reinterpret_cast<Mask*>(job.scratch) + i64(blockIdx.x) * threads * STATE_MASKS;
  for (const u64 queued = job.totals->queued;; __syncthreads()) {
    if (threadIdx.x == 0) taken = atomicAdd(&job.totals->taken, u64(threads));
    __syncthreads();
    if (taken >= queued) return;
    if (lane < job.lanes && taken + thread < queued) {
      const CodeBlock& block = job.blocks[job.queue[taken + thread]];
      const State state = {masks + thread, threads, block.stripes(), block.groups_across()};
      BlockDecoder(block, state, tables, zero_contexts)
          .decode(block.passes, job.words + block.first_word);
    }
  }
}
