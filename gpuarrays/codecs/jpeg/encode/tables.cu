// Stage 3: makes the best Huffman tables for a tile (ITU-T T.81, annex K.2), which tell where each
// part starts in its scan. One thread block for each tile, and one warp for each table.
#include "job.cuh"
#include "../../prefix_sum.cuh"

static_assert(WARPS == TABLES);
constexpr int RESERVED = SYMBOLS;  // It takes the code of all ones, which no symbol may have.
constexpr int MOST_LEAVES = MOST_SYMBOLS + 1;
constexpr int MOST_DEPTH = 48;  // A deeper tree needs more than 2^32 symbols.

// Nodes are ordered by weight, and then by falling symbol, as libjpeg breaks ties.
struct Node {
  u64 key;

  __device__ static Node of(u64 weight, int symbol) { return {weight << 16 | (RESERVED - symbol)}; }
  __device__ u64 weight() const { return key >> 16; }
  __device__ int symbol() const { return RESERVED - u16(key); }
};

struct Tree {
  int size;                     // In leaves.
  Node leaves[MOST_LEAVES];     // In order. The first is RESERVED.
  Node branches[MOST_LEAVES];   // In the order in which they are made.
  u8 leaf_depths[MOST_LEAVES];  // Both hold each node's parent at first.
  u8 branch_depths[MOST_LEAVES];
  u8 codes_of_length[MOST_DEPTH + 1];

  // Each branch is heavier than those before it, so the lightest node is at the front of a list.
  __device__ void grow() {
    int leaf = 0, branch = 0;
    for (int made = 0; made < size - 1; ++made) {
      const auto take_lightest = [&] {
        const bool is_leaf =
            leaf < size && (branch == made || leaves[leaf].key < branches[branch].key);
        (is_leaf ? leaf_depths[leaf] : branch_depths[branch]) = made;
        return is_leaf ? leaves[leaf++] : branches[branch++];
      };
      const Node first = take_lightest(), second = take_lightest();
      branches[made] = Node::of(first.weight() + second.weight(), first.symbol());
    }
    branch_depths[size - 2] = 0;
    for (int i = size - 3; i >= 0; --i) branch_depths[i] = branch_depths[branch_depths[i]] + 1;
    for (int i = 0; i < size; ++i) leaf_depths[i] = branch_depths[leaf_depths[i]] + 1;
  }

  // Of two codes that are too long, one takes their parent's place, and one pairs with a shorter.
  __device__ void choose_lengths() {
    u8* codes = codes_of_length;
    for (int length = 0; length <= MOST_DEPTH; ++length) codes[length] = 0;
    for (int i = 0; i < size; ++i) ++codes[leaf_depths[i]];
    int longest = leaf_depths[0];
    for (; longest > MAX_CODE_LENGTH; --longest) {
      while (codes[longest]) {
        int shorter = longest - 2;
        while (!codes[shorter]) --shorter;
        codes[longest] -= 2, codes[longest - 1] += 1;
        codes[shorter] -= 1, codes[shorter + 1] += 2;
      }
    }
    --codes[longest];  // That of RESERVED.
  }

  // Where a leaf stands in the table, which is in order of depth and then of symbol.
  __device__ int place_of(int leaf) const {
    const auto order = [&](int i) { return leaf_depths[i] << 16 | leaves[i].symbol(); };
    int place = 0;
    for (int other = 1; other < size; ++other) place += order(other) < order(leaf);
    return place;
  }

  __device__ Code code_at(int place, int symbol) const {
    int length = 1, first = 0;
    for (; place >= codes_of_length[length]; ++length) {
      place -= codes_of_length[length];
      first = 2 * (first + codes_of_length[length]);
    }
    return Code::of(first + place, length, symbol);
  }

  static constexpr int SEGMENT_HEAD = 5 + MAX_CODE_LENGTH;
  __device__ int segment_bytes() const { return SEGMENT_HEAD + size - 1; }
};

// Every thread of the block has to call this.
__device__ inline void sort_leaves(Tree& tree, const Part* parts, int part_count) {
  const int table = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  Node* unsorted = tree.branches;
  if (lane == 0) tree.size = 1, unsorted[0] = Node::of(1, RESERVED);
  __syncthreads();
  u32 counts[SYMBOLS / WARP] = {};
  for (int part = 0; part < part_count; ++part)
#pragma unroll
    for (int i = 0; i < SYMBOLS / WARP; ++i)
      counts[i] += parts[part].counts[table * SYMBOLS + i * WARP + lane];
#pragma unroll
  for (int i = 0; i < SYMBOLS / WARP; ++i)
    if (counts[i]) unsorted[atomicAdd(&tree.size, 1)] = Node::of(counts[i], i * WARP + lane);
  __syncthreads();
  for (int i = lane; i < tree.size; i += WARP) {
    int place = 0;
    for (int other = 0; other < tree.size; ++other) place += unsorted[other].key < unsorted[i].key;
    tree.leaves[place] = unsorted[i];
  }
  __syncthreads();
}

// A warp writes a table's codes, and its DHT segment.
__device__ inline void write_table(const Tree& tree, int table, Code* codes, u8* segment) {
  const int lane = threadIdx.x % WARP;
  if (lane == 0) {
    segment[0] = MARKER_PREFIX, segment[1] = DHT;
    segment[2] = 0, segment[3] = tree.segment_bytes() - 2;
    segment[4] = table % 2 << 4 | table / 2;
  }
  if (lane < MAX_CODE_LENGTH) segment[5 + lane] = tree.codes_of_length[1 + lane];
  for (int leaf = 1 + lane; leaf < tree.size; leaf += WARP) {
    const int place = tree.place_of(leaf), symbol = tree.leaves[leaf].symbol();
    segment[Tree::SEGMENT_HEAD + place] = symbol;
    codes[symbol] = tree.code_at(place, symbol);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) make_tables(const Job job) {
  __shared__ Tree trees[TABLES];
  __shared__ Code codes[TABLES * SYMBOLS];
  if (!job.is_kept[blockIdx.x]) return;
  const int table = threadIdx.x / WARP;
  Part* parts = job.parts + blockIdx.x * job.part_count;
  Coding& coding = job.codings[blockIdx.x];
  Tree& tree = trees[table];

  for (int i = threadIdx.x; i < TABLES * SYMBOLS; i += THREADS) codes[i] = {};
  sort_leaves(tree, parts, job.part_count);
  if (table < job.tables() && threadIdx.x % WARP == 0) tree.grow(), tree.choose_lengths();
  __syncthreads();
  if (table < job.tables()) {
    int start = 0;
    for (int earlier = 0; earlier < table; ++earlier) start += trees[earlier].segment_bytes();
    write_table(tree, table, codes + table * SYMBOLS, coding.segments + start);
    if (table + 1 == job.tables()) coding.segment_bytes = start + tree.segment_bytes();
  }
  __syncthreads();
  for (int i = threadIdx.x; i < TABLES * SYMBOLS; i += THREADS) coding.codes[i] = codes[i];

  u64 bits = 0;
  for (int part = 0; part < job.part_count; ++part) {
    if (threadIdx.x == 0) parts[part].first_bit = bits;
    u32 own = 0;
#pragma unroll
    for (int i = 0; i < TABLES * SYMBOLS; i += THREADS)
      own += parts[part].counts[i + threadIdx.x] * codes[i + threadIdx.x].length();
    bits += prefix_sum(own).total;
  }

  // The scan starts as zeros, but for the ones that fill up its last byte.
  u32* scan = job.scan();
  for (u64 word = threadIdx.x; word < bits / 32; word += THREADS) scan[word] = 0;
  if (threadIdx.x == 0) {
    const int ones = -bits % 8;
    scan[bits / 32] = ((1u << ones) - 1) << -(bits + ones) % 32;
    coding.scan_bytes = (bits + ones) / 8;
  }
}
