// Stored codes into a matrix's parts: what repacking.cpp does for loading and for the disk's readers.
#pragma once

#include <cstdint>

#include "exports.h"

// These are mirrored in repacking.py.
struct PartRows {
  uint8_t* data;
  int64_t row_bytes;

  uint8_t* row(int64_t index) const { return data + index * row_bytes; }
};

struct Repacking {
  const uint8_t* blocks;
  int64_t stride;     // between rows of blocks
  PartRows parts[3];  // in the layout's order. One that it lacks has rows of no bytes
  int32_t type, rows, first_column, columns, superblock;
  float scale;
};

// 1 if the rows are written, and 0 if the type is unknown.
RIMURU_API int32_t rimuru_repack(const Repacking* job);

namespace rimuru {

// `count` bytes of codes that follow each other, lowest bits first. They fill whole blocks of words.
void nibbles_in_planes(const uint8_t* codes, int64_t count, uint8_t* words);
void bytes_in_planes(const uint8_t* codes, int64_t count, uint8_t* words);

}  // namespace rimuru
