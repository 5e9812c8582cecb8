// Plain reads of a buffer by every thread: the most that any kernel could get from this memory.
#pragma once

#include <algorithm>

#include "kernel.h"
#include "sync.h"

namespace rimuru {

class ReadJob {
 public:
  // `bytes` must be positive.
  void start(const char* buffer, int64_t bytes) {
    buffer_ = buffer;
    bytes_ = bytes;
    tickets_.open(divide_up(bytes, kTaskBytes));
  }

  bool available() const { return tickets_.available(); }

  // True for the one call that completes the job.
  bool work(int /*thread*/) {
    int64_t finished = 0;
    for (int64_t ticket; (ticket = tickets_.claim()) != Tickets::kNone; ++finished) {
      if (ticket == 0) start_ = Clock::now();
      read(buffer_ + ticket * kTaskBytes, std::min(kTaskBytes, bytes_ - ticket * kTaskBytes));
    }
    if (finished == 0 || !tickets_.finish(finished)) return false;
    elapsed_ = Clock::now() - start_;
    return true;
  }

  // From the first read to the last, so the time to wake the threads is left out.
  double seconds() const { return std::chrono::duration<double>(elapsed_).count(); }

 private:
  static constexpr int64_t kTaskBytes = 1 << 20;

  // One load brings in a whole line.
  static void read(const volatile char* start, int64_t bytes) {
    const int64_t stream_bytes = bytes / (kReadStreams * kLineBytes) * kLineBytes;
    for (int64_t offset = 0; offset < stream_bytes; offset += kLineBytes) {
      for (int stream = 0; stream < kReadStreams; ++stream) start[stream * stream_bytes + offset];
    }
    for (int64_t offset = kReadStreams * stream_bytes; offset < bytes; offset += kLineBytes) start[offset];
  }

  const char* buffer_ = nullptr;
  int64_t bytes_ = 0;
  Clock::time_point start_;
  Clock::duration elapsed_{};
  Tickets tickets_;
};

}  // namespace rimuru
