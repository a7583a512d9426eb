// Stage 2: walks each tile's packets, to find the bytes and the coding passes of its code-blocks.
// One thread for each tile, alone in its warp, since no two walks are alike.
#include "boxes.cuh"
#include "packet_header.cuh"
#include "progression.cuh"
#include "quantisation.cuh"
#include "queue.cuh"

class Walk {
 public:
  __device__ Status run(const Job& job, i64 number) {
    const Codestream& stream = job.codestreams[number];
    blocks = job.blocks + stream.first_block;
    pieces = job.pieces + stream.first_piece;
    lay_out_blocks(job, stream);

    tile = reader_of(job.batch, job.batch.tiles[number]);
    tile.at = stream.first_part;
    part = tile.cut(0);
    parts = stated_parts = 0;
    packets.start(stream);
    for (Packet packet; packets.next(stream, packet);) {
      if (!part.left())
        if (const Status status = open_part()) return status;
      if (const Status status = read_packet(stream, packet)) return status;
    }

    // A last part of no stated length ends with its packets.
    if (part.left() && !open_ended) return UNEXPECTED_PACKET;
    tile.at = part.at;
    if (!tile.skip(EOC) || (stated_parts && stated_parts != parts) ||
        (stream.wrapped && tile.left() >= BOX_HEADER))
      return UNEXPECTED_PACKET;
    enlist(job, stream);
    return DECODED;
  }

 private:
  Packets packets;
  Reader tile, part;
  u32 parts, stated_parts;
  bool open_ended;
  CodeBlock* blocks;
  Piece* pieces;  // The next that is free.
  u32 first_block[MAX_COMPONENTS][MAX_LEVELS + 1];

  __device__ void lay_out_blocks(const Job& job, const Codestream& stream) {
    CodeBlock* block = blocks;
    for (int c = 0; c < stream.components; ++c)
      for (int r = 0; r <= stream.component[c].levels; ++r) {
        const Resolution resolution(stream.component[c], r);
        const Pair edge = {1 << resolution.block.x, 1 << resolution.block.y};
        first_block[c][r] = block - blocks;
        for (int b = 0; b < resolution.bands(); ++b) {
          const Band band = resolution.band(b);
          const auto [planes, step] = quantisation_of(stream.component[c], stream.precision, r, b);
          const int corner = c * job.component_size() + band.corner.y * job.pitch() + band.corner.x;
          for (int y = 0; y < band.size.y; y += edge.y)
            for (int x = 0; x < band.size.x; x += edge.x, ++block) {
              block->corner = corner + y * job.pitch() + x;
              block->width = min(edge.x, band.size.x - x);
              block->height = min(edge.y, band.size.y - y);
              block->orientation = band.orientation;
              block->planes = max(planes, 0);
              block->step = step;
            }
        }
      }
  }

  // Reads the header of a tile-part (A.4.2).
  __device__ Status open_part() {
    const i64 start = tile.at;
    if (!tile.skip(SOT) || tile.take(2) != SOT_LENGTH || tile.take(2)) return UNEXPECTED_PACKET;
    const i64 length = tile.take(4);
    const u32 number = tile.take(1), count = tile.take(1);
    if (count && stated_parts && count != stated_parts) return UNEXPECTED_HEADER;
    stated_parts = max(stated_parts, count);
    open_ended = !length;
    part = tile.cut((open_ended ? tile.end - 2 : start + length) - tile.at);
    if (number != parts++ || part.left() < 0) return UNEXPECTED_PACKET;
    while (!part.skip(SOD)) {
      const u32 marker = part.take(2);
      const Reader segment = part.segment();
      if (segment.left() <= 0) return UNEXPECTED_HEADER;
      // The stage before has read those of the first part.
      if (number && marker != COM && marker != PLT) return RARE_CODING;
      // The last of PLT's lengths must not go on.
      if (marker == PLT && segment.here()[segment.left() - 1] & 0x80) return UNEXPECTED_HEADER;
    }
    return DECODED;
  }

  __device__ Status read_packet(const Codestream& stream, const Packet& packet) {
    if (stream.marks_packets && part.skip(SOP) && part.take(4) >> 16 != SOP_LENGTH)
      return UNEXPECTED_PACKET;
    Piece* piece = pieces;
    Bits bits = {part};
    if (bits.take(1))
      if (const Status status = read_precinct(stream, packet, bits)) return status;
    bits.finish();
    if (stream.marks_headers && !part.skip(EPH)) return UNEXPECTED_PACKET;
    for (; piece < pieces; ++piece) piece->start = part.cut(piece->length).here();
    return part.left() < 0 ? UNEXPECTED_PACKET : DECODED;
  }

  __device__ Status read_precinct(const Codestream& stream, const Packet& packet, Bits& bits) {
    const Resolution resolution(stream.component[packet.component], packet.resolution);
    const Pair span = resolution.span;
    const Pair first = {packet.precinct.x << span.x, packet.precinct.y << span.y};
    CodeBlock* of_band = blocks + first_block[packet.component][packet.resolution];
    i64 body = 0;
    for (int b = 0; b < resolution.bands(); of_band += resolution.band(b++).count()) {
      const Pair all = resolution.band(b).blocks;
      const Pair count = {min(1 << span.x, all.x - first.x), min(1 << span.y, all.y - first.y)};
      if (count.x <= 0 || count.y <= 0) continue;
      const Precinct precinct = {of_band + first.y * all.x + first.x, all.x, count};
      if (precinct.tree_height() > MAX_TREE_HEIGHT) return RARE_CODING;
      for (int y = 0; y < count.y; ++y)
        for (int x = 0; x < count.x; ++x) {
          u32 length;
          if (const Status status = read_block(bits, precinct, x, y, packet.layer, length))
            return status;
          // So there are never more pieces than bytes.
          if ((body += length) > part.left()) return UNEXPECTED_PACKET;
          if (length) add_piece(precinct.block(x, y), length);
        }
    }
    return DECODED;
  }

  __device__ void add_piece(CodeBlock& block, u32 length) {
    *pieces = {nullptr, length, 0};
    if (block.last)
      block.last->next = pieces - block.last;
    else
      block.first = pieces;
    block.last = pieces++;
    block.bytes += length;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) read_packets(const Job job) {
  __shared__ Walk walks[WARPS];
  const int warp = threadIdx.x / WARP;
  const i64 number = i64(blockIdx.x) * WARPS + warp;
  if (threadIdx.x % WARP == 0 && number < job.batch.count && job.status[number] == DECODED)
    job.status[number] = walks[warp].run(job, number);
}
