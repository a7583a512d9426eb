// Stage 1: reads and checks each tile's headers (Annex A), and reserves room for its
// code-blocks. One thread for each tile.
#include "boxes.cuh"
#include "geometry.cuh"
#include "quantisation.cuh"

constexpr u32 EXTENSIONS = 0xC000;  // In Rsiz: Part 2, and the high-throughput block coder.
enum CodingStyle { HAS_PRECINCTS = 1, HAS_SOP = 2, HAS_EPH = 4 };

// Records of code-blocks should take less room than the pixels.
constexpr int SPARE_BLOCKS = 512, SAMPLES_PER_BLOCK = 128;
// One thread visits each block for each layer, however few bytes the packets have.
constexpr int MAX_VISITS = 1 << 18;

__device__ inline Status read_size(const Job& job, const Tile& tile, Reader siz,
                                   Codestream& stream) {
  if (siz.take(2) & EXTENSIONS) return RARE_CODING;
  const i64 width = siz.take(4), height = siz.take(4);
  const bool offset = siz.take(4) | siz.take(4);
  const i64 part_width = siz.take(4), part_height = siz.take(4);
  const bool parts_offset = siz.take(4) | siz.take(4);
  stream.components = siz.take(2);
  if (siz.left() != 3 * stream.components || max(part_width, part_height) >> 31)
    return UNEXPECTED_HEADER;
  if (offset || parts_offset || part_width < width || part_height < height ||
      width < tile.columns || width > job.batch.tile_width || height < tile.rows ||
      height > job.batch.tile_height || stream.components != job.samples)
    return RARE_LAYOUT;

  const u32 depth = siz.peek(1);
  stream.precision = depth % 128 + 1;
  stream.is_signed = depth / 128;
  if (stream.precision > 8 * job.batch.pixel_bytes / job.samples) return RARE_LAYOUT;
  for (int c = 0; c < stream.components; ++c) {
    if (siz.take(1) != depth) return RARE_LAYOUT;
    const int x = siz.take(1) - 1, y = siz.take(1) - 1;
    const Pair chroma = stream.component[1].halved;
    // 4:4:4, 4:2:2 or 4:2:0.
    if (y < 0 || y > x || x > min(c, 1) || (c == 2 && (x != chroma.x || y != chroma.y)))
      return RARE_LAYOUT;
    stream.component[c].halved = {x, y};
    stream.component[c].size = ceil_shift(Pair{int(width), int(height)}, {x, y});
  }
  return DECODED;
}

// What COD and COC have in common.
__device__ inline Status read_coding(Reader segment, u32 style, Component& component) {
  component.levels = segment.take(1);
  component.block.x = segment.take(1) + 2;
  component.block.y = segment.take(1) + 2;
  const u32 block_style = segment.take(1), wavelet = segment.take(1);
  component.reversible = wavelet;
  component.precinct_sizes = style & HAS_PRECINCTS ? segment.here() : nullptr;
  if (wavelet > 1 || segment.left() != (style & HAS_PRECINCTS ? component.levels + 1 : 0))
    return UNEXPECTED_HEADER;
  for (segment.take(1); segment.left() > 0;)
    if (const u32 sizes = segment.take(1); sizes % 16 == 0 || sizes / 16 == 0)
      return UNEXPECTED_HEADER;
  const int edge = 1 << min(max(component.block.x, component.block.y), 30);
  return block_style || component.levels > MAX_LEVELS || edge > MAX_BLOCK_EDGE ? RARE_CODING
                                                                               : DECODED;
}

__device__ inline Status read_default_coding(Reader cod, Codestream& stream) {
  const u32 style = cod.take(1), progression = cod.take(1);
  stream.layers = cod.take(2);
  const u32 transform = cod.take(1);
  if (style > (HAS_PRECINCTS | HAS_SOP | HAS_EPH) || progression > CPRL || !stream.layers ||
      transform > 1)
    return UNEXPECTED_HEADER;
  stream.progression = Progression(progression);
  stream.marks_packets = style & HAS_SOP;
  stream.marks_headers = style & HAS_EPH;
  stream.transformed = transform;
  for (int c = 0; c < stream.components; ++c)
    if (const Status status = read_coding(cod, style, stream.component[c])) return status;
  return stream.layers > MAX_LAYERS ? RARE_CODING : DECODED;
}

// The rest of the main header, up to SOT, or that of the first tile-part, up to SOD. In each, a
// default has to come before its exceptions, since decoders disagree about the other order.
__device__ inline Status read_segments(Reader& reader, Marker until, Codestream& stream,
                                       int (&bands)[MAX_COMPONENTS]) {
  const bool in_part = until == SOD;
  bool has_coding = false, has_steps = false;
  while (reader.peek(2) != until) {
    const u32 marker = reader.take(2);
    Reader segment = reader.segment();
    const int c = marker == COC || marker == QCC ? segment.take(1) : 0;
    if (segment.left() <= 0 || c >= stream.components) return UNEXPECTED_HEADER;
    if (marker == COD && !has_coding) {
      if (const Status status = read_default_coding(segment, stream)) return status;
    } else if (marker == COC && (has_coding || in_part)) {
      const u32 style = segment.take(1);
      if (const Status status = read_coding(segment, style, stream.component[c])) return status;
    } else if ((marker == QCD && !has_steps) || (marker == QCC && (has_steps || in_part))) {
      for (int other = c; other < (marker == QCC ? c + 1 : stream.components); ++other) {
        stream.component[other].quantisation = segment.here();
        if (!(bands[other] = bands_with_steps(segment))) return UNEXPECTED_HEADER;
      }
    } else if (marker != COM && (in_part ? marker != PLT : marker != TLM || segment.left() < 2)) {
      return marker >> 8 == 0xFF ? RARE_CODING : UNEXPECTED_HEADER;
    }
    has_coding |= marker == COD || marker == COC;
    has_steps |= marker == QCD || marker == QCC;
  }
  return in_part || (has_coding && has_steps) ? DECODED : UNEXPECTED_HEADER;
}

// The next stage checks the tile-part's length.
__device__ inline Status read_parameters(Reader reader, Codestream& stream) {
  int bands[MAX_COMPONENTS] = {};  // That have a step.
  if (const Status status = read_segments(reader, SOT, stream, bands)) return status;
  stream.first_part = reader.at;
  reader.cut(2 + SOT_LENGTH);
  if (const Status status = read_segments(reader, SOD, stream, bands)) return status;
  for (int c = 0; c < stream.components; ++c)
    if (bands[c] < 1 + 3 * stream.component[c].levels) return UNEXPECTED_HEADER;
  return DECODED;
}

// The host decoder makes the same choice; see `bitstreams/jpeg2000.py`.
__device__ inline Status choose_colours(const Job& job, bool says_sycc, Codestream& stream) {
  if (stream.components == 1) return stream.transformed ? UNEXPECTED_HEADER : DECODED;
  const Component& first = stream.component[0];
  const bool subsampled = stream.component[1].halved.x;
  for (const Component& other : stream.component)
    if (stream.transformed &&
        (subsampled || other.reversible != first.reversible || other.levels != first.levels))
      return UNEXPECTED_HEADER;
  const bool bytes = stream.precision <= 8 && !stream.is_signed;
  if (subsampled || says_sycc)
    stream.conversion = AS_OPENJPEG;
  else if (job.container_says_ycbcr && bytes && !stream.transformed && !stream.wrapped)
    stream.conversion = AS_JPEG;
  return DECODED;
}

__device__ inline Status reserve(const Job& job, const Tile& tile, Codestream& stream) {
  int levels = 0;
  for (int c = 0; c < stream.components; ++c) {
    levels = max(levels, stream.component[c].levels);
    for (int r = 0; r <= stream.component[c].levels; ++r) {
      const Resolution resolution(stream.component[c], r);
      for (int b = 0; b < resolution.bands(); ++b) stream.blocks += resolution.band(b).count();
    }
  }
  const i64 samples = job.batch.tile_height * job.batch.tile_width * job.samples;
  const i64 visits = i64(stream.blocks) * stream.layers;
  if (stream.blocks > SPARE_BLOCKS + samples / SAMPLES_PER_BLOCK || visits > MAX_VISITS)
    return RARE_CODING;
  const i64 pieces = min(visits, tile.length);  // None is empty.
  stream.first_block = atomicAdd(&job.totals->blocks, u64(stream.blocks));
  stream.first_piece = atomicAdd(&job.totals->pieces, u64(pieces));
  atomicMax(&job.totals->levels, u64(levels));
  return DECODED;
}

__device__ inline Status read_header(const Job& job, const Tile& tile, Codestream& stream) {
  Reader reader = reader_of(job.batch, tile);
  Boxes boxes = {};
  stream = {};
  stream.wrapped = reader.peek(2) != SOC;
  if (tile.length >> 31 || (stream.wrapped && !read_boxes(reader, boxes)) || !reader.skip(SOC) ||
      !reader.skip(SIZ))
    return UNEXPECTED_HEADER;
  if (const Status status = read_size(job, tile, reader.segment(), stream)) return status;
  const Pair size = stream.component[0].size;
  if (stream.wrapped && (boxes.width != u32(size.x) || boxes.height != u32(size.y) ||
                         boxes.components != u32(stream.components)))
    return UNEXPECTED_HEADER;
  if (const Status status = read_parameters(reader, stream)) return status;
  if (const Status status = choose_colours(job, boxes.colour_space == SYCC, stream)) return status;
  return reserve(job, tile, stream);
}

extern "C" __global__ void __launch_bounds__(THREADS) read_headers(const Job job) {
  const i64 number = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (number < job.batch.count)
    job.status[number] = read_header(job, job.batch.tiles[number], job.codestreams[number]);
}
