// The order of a tile's packets (B.12).
//
// Each resolution of each component has a simple order of its own. All five progressions are merges
// of those, and differ in the key by which they merge.
#pragma once
#include "geometry.cuh"

struct Packet {
  int component, resolution, layer;
  Pair precinct;
};

class Packets {
 public:
  __device__ void start(const Codestream& stream) {
    for (int c = 0; c < MAX_COMPONENTS; ++c)
      for (int r = 0; r <= MAX_LEVELS; ++r) {
        const bool exists = c < stream.components && r <= stream.component[c].levels;
        taken[c][r] = 0;
        keys[c][r] = exists ? key_of(stream, upcoming(stream, c, r)) : FINISHED;
      }
  }

  // False after the last.
  __device__ bool next(const Codestream& stream, Packet& packet) {
    int c = 0, r = 0;
    for (int other = 0; other < stream.components; ++other)
      for (int level = 0; level <= stream.component[other].levels; ++level)
        if (keys[other][level] < keys[c][r]) c = other, r = level;
    if (keys[c][r] == FINISHED) return false;
    packet = upcoming(stream, c, r);
    const Pair precincts = Resolution(stream.component[c], r).precincts;
    const bool more = ++taken[c][r] < u32(precincts.x * precincts.y) * stream.layers;
    keys[c][r] = more ? key_of(stream, upcoming(stream, c, r)) : FINISHED;
    return true;
  }

 private:
  static constexpr u64 FINISHED = ~0ull;
  u64 keys[MAX_COMPONENTS][MAX_LEVELS + 1];
  u32 taken[MAX_COMPONENTS][MAX_LEVELS + 1];

  __device__ Packet upcoming(const Codestream& stream, int c, int r) const {
    const Pair precincts = Resolution(stream.component[c], r).precincts;
    const u32 n = taken[c][r], count = precincts.x * precincts.y;
    const bool by_layer = stream.progression <= RLCP;
    const int layer = by_layer ? n / count : n % stream.layers;
    const int precinct = by_layer ? n % count : n / stream.layers;
    return {c, r, layer, {precinct % precincts.x, precinct / precincts.x}};
  }

  // Ties go to the lower component, and then to the lower resolution.
  __device__ static u64 key_of(const Codestream& stream, const Packet& packet) {
    const Component& component = stream.component[packet.component];
    const Pair exponent = Resolution(component, packet.resolution).precinct;
    const int halvings = component.levels - packet.resolution;
    const u64 x = u64(packet.precinct.x) << (exponent.x + halvings + component.halved.x);
    const u64 y = u64(packet.precinct.y) << (exponent.y + halvings + component.halved.y);
    const u64 position = y * stream.component[0].size.x + x;
    const auto key = [](u64 major, u64 minor) { return major << 32 | minor; };
    switch (stream.progression) {
      case LRCP: return key(packet.layer, packet.resolution);
      case RLCP: return key(packet.resolution, packet.layer);
      case RPCL: return key(packet.resolution, position);
      case PCRL: return position;
      default: return key(packet.component, position);
    }
  }
};
