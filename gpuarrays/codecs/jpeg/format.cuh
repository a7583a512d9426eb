// What ITU-T T.81 lays down, for both the decoder and the encoder.
#pragma once
#include "../../runtime/kernel.cuh"

constexpr int MAX_COMPONENTS = 3;
constexpr int BLOCK_EDGE = 8;
constexpr int BLOCK_SIZE = 64;
constexpr int MAX_CODE_LENGTH = 16;
constexpr int SIXTEEN_ZEROS = 0xF0;  // An AC symbol.

enum Marker : u8 {
  STUFFED = 0x00,
  SOF0 = 0xC0,
  SOF1 = 0xC1,
  DHT = 0xC4,
  SOF15 = 0xCF,
  RST0 = 0xD0,
  RST7 = 0xD7,
  SOI = 0xD8,
  EOI = 0xD9,
  SOS = 0xDA,
  DQT = 0xDB,
  DRI = 0xDD,
  APP0 = 0xE0,
  APP14 = 0xEE,
  APP15 = 0xEF,
  COM = 0xFE,
  MARKER_PREFIX = 0xFF,
};

// A coefficient's position in the block, by its position in the scan.
__device__ const u8 UNZIGZAG[BLOCK_SIZE] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
