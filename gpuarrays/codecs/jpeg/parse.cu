// Stage 1: reads each tile's headers into a Frame (ITU-T T.81, annex B). One thread for each tile.
#include "job.cuh"

constexpr int TABLE_SLOTS = 4;
constexpr int MAX_DC_SYMBOL = 15;
constexpr i64 MAX_TILE_BYTES = 1 << 27;  // Keeps bit positions far from overflowing 32 bits.

// A stretch of bytes that gives zeros once it is used up.
struct Bytes {
  const u8* at;
  i64 left;

  __device__ int byte() { return left > 0 ? (--left, *at++) : 0; }
  __device__ int word() {
    const int high = byte();
    return high << 8 | byte();
  }
  // The next `count` bytes, or null if there are fewer.
  __device__ const u8* take(i64 count) {
    if (count < 0 || count > left) return nullptr;
    at += count;
    left -= count;
    return at - count;
  }
  __device__ bool starts_with(const char* text, int count) const {
    for (int i = 0; i < count; ++i)
      if (i >= left || at[i] != text[i]) return false;
    return true;
  }
};

// Whether the counts make a prefix code with no word of all ones, as libjpeg demands.
__device__ bool is_prefix_code(const u8* counts, int& symbols) {
  int next_code = 0;
  symbols = 0;
  for (int length = 1; length <= MAX_CODE_LENGTH; ++length) {
    symbols += counts[length - 1];
    next_code = 2 * next_code + counts[length - 1];
    if (next_code >= 1 << length) return false;
  }
  return symbols <= 256;
}

class Parser {
 public:
  Frame frame = {};

  // Reads segments until the scan starts or the bytes end.
  __device__ Status read_segments(Bytes& bytes) {
    while (bytes.left && !scan_found_) {
      int marker = bytes.byte();
      if (marker != MARKER_PREFIX) return UNEXPECTED_HEADER;
      while (marker == MARKER_PREFIX) marker = bytes.byte();
      const int length = bytes.word() - 2;
      const u8* payload = bytes.take(length);
      if (!payload) return UNEXPECTED_HEADER;
      if (const Status status = read_segment(marker, {payload, length})) return status;
    }
    return DECODED;
  }

  __device__ bool scan_found() const { return scan_found_; }

  // A stream's own evidence beats its container's. `host.py` follows the same rule.
  __device__ bool is_ycbcr(bool container_says_so) const {
    if (frame.components == 1) return false;
    if (jfif_) return true;
    if (adobe_transform_ >= 0) return adobe_transform_ != 0;
    if (id_[0] == 'R' && id_[1] == 'G' && id_[2] == 'B') return false;
    return container_says_so || frame.h * frame.v > 1;
  }

 private:
  const u8* quantisation_[TABLE_SLOTS] = {};
  const u8* huffman_[2][TABLE_SLOTS] = {};  // DC, then AC.
  int id_[MAX_COMPONENTS] = {};
  int quantisation_slot_[MAX_COMPONENTS] = {};
  int adobe_transform_ = -1;
  bool jfif_ = false;
  bool scan_found_ = false;

  __device__ Status read_segment(int marker, Bytes segment) {
    switch (marker) {
      case DQT:
        return read_quantisation_tables(segment);
      case DHT:
        return read_huffman_tables(segment);
      case SOF0:
      case SOF1:
        return read_frame(segment);
      case SOS:
        return read_scan(segment);
      case DRI:
        if (segment.left != 2) return UNEXPECTED_HEADER;
        frame.restart_interval = segment.word();
        return DECODED;
      case APP0:
        jfif_ |= segment.left >= 14 && segment.starts_with("JFIF\0", 5);
        return DECODED;
      case APP14:
        if (segment.left >= 12 && segment.starts_with("Adobe", 5))
          adobe_transform_ = segment.at[11];
        return DECODED;
    }
    if (marker == COM || (marker >= APP0 && marker <= APP15)) return DECODED;
    return marker >= SOF0 && marker <= SOF15 ? NOT_BASELINE : UNEXPECTED_HEADER;
  }

  __device__ Status read_quantisation_tables(Bytes segment) {
    while (segment.left) {
      const u8* table = segment.at;
      const int header = segment.byte(), wide = header >> 4, slot = header & 15;
      if (wide > 1 || slot >= TABLE_SLOTS || !segment.take(BLOCK_SIZE << wide))
        return UNEXPECTED_HEADER;
      quantisation_[slot] = table;
    }
    return DECODED;
  }

  __device__ Status read_huffman_tables(Bytes segment) {
    while (segment.left) {
      const int header = segment.byte(), is_ac = header >> 4, slot = header & 15;
      const u8* counts = segment.take(MAX_CODE_LENGTH);
      int count;
      if (is_ac > 1 || slot >= TABLE_SLOTS || !counts || !is_prefix_code(counts, count))
        return UNEXPECTED_HEADER;
      const u8* symbols = segment.take(count);
      if (!symbols) return UNEXPECTED_HEADER;
      for (int i = 0; !is_ac && i < count; ++i)
        if (symbols[i] > MAX_DC_SYMBOL) return UNEXPECTED_HEADER;
      huffman_[is_ac][slot] = counts;
    }
    return DECODED;
  }

  __device__ Status read_frame(Bytes segment) {
    if (frame.components) return UNEXPECTED_HEADER;
    if (segment.byte() != 8) return NOT_BASELINE;
    frame.height = segment.word();
    frame.width = segment.word();
    frame.components = segment.byte();
    if (frame.components != 1 && frame.components != MAX_COMPONENTS) return RARE_LAYOUT;
    if (segment.left != 3 * frame.components) return UNEXPECTED_HEADER;
    for (int c = 0; c < frame.components; ++c) {
      id_[c] = segment.byte();
      const int sampling = segment.byte();
      quantisation_slot_[c] = segment.byte();
      if (quantisation_slot_[c] >= TABLE_SLOTS) return UNEXPECTED_HEADER;
      const bool halves_chroma = sampling == 0x21 || sampling == 0x22;
      if (sampling != 0x11 && !(c == 0 && halves_chroma)) return RARE_LAYOUT;
      if (c == 0) {
        // A lone component is coded block by block, whatever its sampling factors say.
        frame.h = frame.components == 1 ? 1 : sampling >> 4;
        frame.v = frame.components == 1 ? 1 : sampling & 15;
      }
    }
    if (frame.components > 1 && (id_[0] == id_[1] || id_[0] == id_[2] || id_[1] == id_[2]))
      return RARE_LAYOUT;
    const int mcu_width = frame.h * BLOCK_EDGE, mcu_height = frame.v * BLOCK_EDGE;
    frame.mcus_across = (frame.width + mcu_width - 1) / mcu_width;
    frame.mcus = frame.mcus_across * ((frame.height + mcu_height - 1) / mcu_height);
    return DECODED;
  }

  __device__ Status read_scan(Bytes segment) {
    if (!frame.components) return UNEXPECTED_HEADER;
    if (segment.byte() != frame.components) return RARE_LAYOUT;
    if (segment.left != 2 * frame.components + 3) return UNEXPECTED_HEADER;
    for (int c = 0; c < frame.components; ++c) {
      if (segment.byte() != id_[c]) return RARE_LAYOUT;
      const int slots = segment.byte(), dc = slots >> 4, ac = slots & 15;
      if (dc >= TABLE_SLOTS || ac >= TABLE_SLOTS) return UNEXPECTED_HEADER;
      const Component tables = {quantisation_[quantisation_slot_[c]], huffman_[0][dc],
                                huffman_[1][ac]};
      if (!tables.quantisation || !tables.dc || !tables.ac) return UNEXPECTED_HEADER;
      frame.component[c] = tables;
    }
    const Component* last = frame.component + frame.components - 1;
    while (last > frame.component && last[0].dc == last[-1].dc && last[0].ac == last[-1].ac) --last;
    frame.codings = last - frame.component + 1;
    scan_found_ = true;
    return DECODED;
  }
};

__device__ Status parse_tile(const Job& job, i64 row) {
  const Tile& tile = job.batch.tiles[row];
  Frame& frame = job.frames[row];
  auto* extras = reinterpret_cast<Extras*>(const_cast<Tile*>(job.batch.tiles) + job.batch.count);
  const auto* spans = reinterpret_cast<const Stretch*>(extras + 1);
  const auto* segments =
      reinterpret_cast<const u8*>(spans + (job.shares_tables ? 1 : job.batch.count));
  const Stretch span = spans[job.shares_tables ? 0 : row];
  Bytes tables = {segments + span.offset, span.length};
  Bytes bytes = {job.batch.data + tile.offset, tile.length};
  if (tile.length > MAX_TILE_BYTES) return RARE_LAYOUT;
  if (!job.bare && bytes.word() != (MARKER_PREFIX << 8 | SOI)) return UNEXPECTED_HEADER;

  Parser parser;
  if (const Status status = parser.read_segments(tables)) return status;
  if (job.bare && (!parser.scan_found() || parser.frame.restart_interval)) return UNEXPECTED_HEADER;
  if (const Status status = parser.read_segments(bytes)) return status;
  if (!parser.scan_found()) return UNEXPECTED_HEADER;
  frame = parser.frame;
  frame.scan = job.scans + atomicAdd(&extras->scan_words, u64(tile.length / 4 + 1));
  frame.scan_start = tile.length - bytes.left;
  frame.ycbcr = parser.is_ycbcr(job.container_says_ycbcr);

  // Every later stage relies on this: the frame fills the tile and fits its scratch space.
  const bool whole_mcus = job.plane_height % (frame.v * BLOCK_EDGE) == 0 &&
                          job.plane_width % (frame.h * BLOCK_EDGE) == 0;
  const bool fits = whole_mcus && frame.components == job.batch.pixel_bytes &&
                    tile.rows <= frame.height && frame.height <= job.plane_height &&
                    tile.columns <= frame.width && frame.width <= job.plane_width;
  return fits ? DECODED : UNEXPECTED_HEADER;
}

extern "C" __global__ void __launch_bounds__(THREADS) parse_headers(const Job job) {
  const i64 row = i64{blockIdx.x} * THREADS + threadIdx.x;
  if (row < job.batch.count) job.status[row] = parse_tile(job, row);
}
