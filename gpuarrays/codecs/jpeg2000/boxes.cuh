// The JP2 boxes that some writers put before a codestream (Annex I). Only those that leave the
// pixels alone are accepted: no palette, order of channels or ICC profile.
#pragma once
#include "reader.cuh"

__device__ constexpr u32 box_type(const char (&name)[5]) {
  return name[0] << 24 | name[1] << 16 | name[2] << 8 | name[3];
}

constexpr int BOX_HEADER = 8;
constexpr u32 SIGNATURE = 0x0D0A870A;
constexpr int ENUMERATED = 1;
enum ColourSpace : u32 { SRGB = 16, GREY = 17, SYCC = 18 };

struct Boxes {
  u32 height, width, components;
  u32 colour_space;
};

// The contents of the next box. If that has another type, both readers fail.
__device__ inline Reader open_box(Reader& reader, u32 type) {
  const i64 length = reader.take(4);
  return reader.cut(reader.take(4) == type ? length - BOX_HEADER : -1);
}

// Moves to the codestream.
__device__ inline bool read_boxes(Reader& reader, Boxes& boxes) {
  Reader signature = open_box(reader, box_type("jP  "));
  if (signature.take(4) != SIGNATURE || signature.left()) return false;
  const Reader brands = open_box(reader, box_type("ftyp"));
  if (brands.left() < 8 || brands.left() % 4) return false;

  Reader header = open_box(reader, box_type("jp2h"));
  Reader image = open_box(header, box_type("ihdr"));
  boxes.height = image.take(4);
  boxes.width = image.take(4);
  boxes.components = image.take(2);
  Reader colour = open_box(header, box_type("colr"));
  if (image.left() != 4 || header.left() || colour.take(3) >> 16 != ENUMERATED) return false;
  boxes.colour_space = colour.take(4);
  if (colour.left() || boxes.colour_space < SRGB || boxes.colour_space > SYCC) return false;

  reader.take(4);  // The codestream has lengths of its own.
  return reader.take(4) == box_type("jp2c");
}
