// Reads some rows of a piece of an expert from its file, and converts them into the expert's page.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "repacking.h"

namespace rimuru {

// Any positive status is an errno. All but `kReady` and `kBusy` are final.
enum Status : int32_t {
  kReady = 0,
  kBusy = -2,
  kBadRequest = -3,
  kShortRead = -4,
  kFileChanged = -5,
  kNotANumber = -6
};

// All of these are rows of int64 arrays in disk.py, and rimuru/quant/pieces.py says what their fields mean.
enum Change : int64_t { kWholeBlocks, kCopy, kWiden, kInvert, kNibblePlanes, kBytePlanes, kGgml };

struct PageRows {
  int64_t start, row_bytes;
};

struct Conversion {
  Change change;
  PageRows target;
  int64_t rows, stride, width, repeat, phase, muted, mask, most, twin;
  PageRows second, third;
  int64_t type, first_column, columns, superblock;
};

struct Piece {
  int64_t file, offset, conversion;
};

struct StoredFile {
  int64_t descriptor, bytes, modified_ns, is_direct;
};

using ReadCall = ssize_t (*)(int, void*, size_t, off_t);

// One for each thread.
class PieceReader {
 public:
  explicit PieceReader(ReadCall read) : read_(read) {}

  // The target's rows from `first` to `end`.
  int32_t read(const StoredFile& file, int64_t offset, const Conversion& how, int64_t first, int64_t end,
               uint8_t* page) {
    const int64_t top = (first + how.phase) / how.repeat, count = (end - 1 + how.phase) / how.repeat + 1 - top;
    const int64_t length = (count - 1) * how.stride + how.width + (how.twin ? how.stride / 2 : 0);
    offset += top * how.stride;
    if (how.change == kWholeBlocks) return fill(file, offset, length, page + first * how.stride);
    const int64_t lead = offset % kBlock;
    buffer_.resize(std::max<size_t>(buffer_.size(), whole_blocks(lead + length) / kBlock));
    uint8_t* const blocks = reinterpret_cast<uint8_t*>(buffer_.data());
    if (const int32_t status = fill(file, offset - lead, lead + length, blocks)) return status;
    for (int half = 0; half < (how.twin ? 2 : 1); ++half) {
      uint8_t* const stored = blocks + lead + half * (how.stride / 2);
      if (!prepare(stored, how.stride ? count : 1, how)) return kNotANumber;
      if (const int32_t status = convert(stored, top, how, first, end, page + half * how.twin)) return status;
    }
    return kReady;
  }

  int64_t take_bytes_read() { return std::exchange(bytes_read_, 0); }

 private:
  static constexpr int64_t kBlock = 4096;

  struct alignas(kBlock) Block {
    uint8_t bytes[kBlock];
  };

  static int64_t whole_blocks(int64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

  // At least `needed` bytes, in whole blocks unless the file ends. A write stamps the file before it changes
  // any byte, so an unchanged stamp afterwards proves the read.
  int32_t fill(const StoredFile& file, int64_t offset, int64_t needed, uint8_t* out) {
    const int64_t length = whole_blocks(needed);
    int32_t status = kReady;
    for (int64_t done = 0; done < needed && status == kReady;) {
      const ssize_t count = read_(file.descriptor, out + done, length - done, offset + done);
      if (count > 0) {
        done += count;
        bytes_read_ += count;
      } else if (count == 0 || errno != EINTR) {
        status = count == 0 ? kShortRead : errno ? errno : EIO;
      }
    }
    struct stat now;
    if (fstat(file.descriptor, &now) != 0) return errno;
    const int64_t modified_ns = now.st_mtim.tv_sec * 1'000'000'000LL + now.st_mtim.tv_nsec;
    if (now.st_size != file.bytes || modified_ns != file.modified_ns) return kFileChanged;
    if (!file.is_direct) posix_fadvise(file.descriptor, offset, length, POSIX_FADV_DONTNEED);
    return status;
  }

  // Mutes the rows' first bytes. False if any value is out of its range.
  static bool prepare(uint8_t* stored, int64_t rows, const Conversion& how) {
    const auto largest = how.mask >> 16 ? largest_of<uint32_t> : how.mask >> 8 ? largest_of<uint16_t> : largest_of<uint8_t>;
    for (int64_t row = 0; row < rows && (how.mask || how.muted); ++row, stored += how.stride) {
      std::memset(stored, 0, how.muted);
      if (how.mask && largest(stored, how.width, how.mask) > how.most) return false;
    }
    return true;
  }

  template <typename Bits>
  static int64_t largest_of(const uint8_t* stored, int64_t bytes, int64_t mask) {
    Bits most = 0;
    for (int64_t at = 0; at < bytes; at += sizeof(Bits)) {
      Bits value;
      std::memcpy(&value, stored + at, sizeof value);
      most = std::max<Bits>(most, value & static_cast<Bits>(mask));
    }
    return most;
  }

  // `stored` is stored row `top`.
  int32_t convert(const uint8_t* stored, int64_t top, const Conversion& how, int64_t first, int64_t end,
                  uint8_t* page) {
    const auto part = [&](const PageRows& rows) {
      return PartRows{page + rows.start + first * rows.row_bytes, rows.row_bytes};
    };
    if (how.change == kGgml) {
      const Repacking job{stored,
                          how.stride,
                          {part(how.target), part(how.second), part(how.third)},
                          static_cast<int32_t>(how.type),
                          static_cast<int32_t>(end - first),
                          static_cast<int32_t>(how.first_column),
                          static_cast<int32_t>(how.columns),
                          static_cast<int32_t>(how.superblock),
                          1.0f};
      return rimuru_repack(&job) == 1 ? kReady : kNoResources;
    }
    const PartRows target = part(how.target);
    for (int64_t row = first; row < end; ++row) {
      const uint8_t* const source = stored + ((row + how.phase) / how.repeat - top) * how.stride;
      if (!convert_row(how.change, source, how.width, target.row(row - first), target.row_bytes)) return kNotANumber;
    }
    return kReady;
  }

  // False if that gives a value which is not finite.
  bool convert_row(Change change, const uint8_t* source, int64_t width, uint8_t* target, int64_t room) {
    if (change == kCopy) {
      std::fill(std::copy_n(source, width, target), target + room, 0);
    } else if (change == kWiden) {
      std::memset(target, 0, room);
      for (int64_t at = 0; at < width; at += 2) std::memcpy(target + 2 * at + 2, source + at, 2);
    } else if (change == kInvert) {
      float value;
      std::memcpy(&value, source, sizeof value);
      value = 1 / value;
      std::memcpy(target, &value, sizeof value);
      return std::isfinite(value);
    } else {
      if (width < room) {
        padded_.assign(room, 0);
        source = static_cast<uint8_t*>(std::memcpy(padded_.data(), source, width));
      }
      (change == kNibblePlanes ? nibbles_in_planes : bytes_in_planes)(source, room, target);
    }
    return true;
  }

  const ReadCall read_;
  std::vector<Block> buffer_;
  std::vector<uint8_t> padded_;
  int64_t bytes_read_ = 0;
};

}  // namespace rimuru
