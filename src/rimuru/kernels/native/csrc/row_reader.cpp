// Threads that fetch rows of a table on disk for a GPU, with no Python in between. See row_reader.py.
//
// Reads go through the page cache, which keeps the common rows. A thread announces a whole batch to the
// kernel before it waits for the first of them, so a few threads keep a drive's queue full.
//
// Between two requests, some of the threads may bring the rows that the host expects into the page cache.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <condition_variable>
#include <iterator>
#include <mutex>
#include <vector>

#include "dtypes.h"
#include "exports.h"
#include "sync.h"

namespace rimuru {

struct Run {
  int64_t start;
  int32_t file;
};

// With `bits` of 0 the values are plain. Otherwise each is `levels[code]`, and they lie in blocks of 32:
// `halves` float16s, which are a factor and then a term, any fifth bits, and the codes. Where two codes
// share a byte, the block's first 16 are the low halves.
struct RowCode {
  Dtype plain;
  int32_t bits, halves;
  float scale;
  float levels[256];
};

struct RowJob {
  const Run* runs;
  int64_t run_count, run_rows, row_bytes, columns;
  RowCode code;
  // The mailbox.
  const int32_t* request;
  int32_t* done;
  const int64_t* ids;
  char* rows;
  int64_t max_rows;
  Dtype dtype;
};

namespace {

constexpr int kBlock = 32;
constexpr int32_t kBeyondTheEnd = -1;  // in place of an errno

template <class F>
float value_at(const uint8_t* bytes, int64_t index) {
  typename F::Value value;
  std::memcpy(&value, bytes + index * sizeof value, sizeof value);
  return to_float<F>(value);
}

float decode(const RowCode& code, const uint8_t* row, int64_t column) {
  if (code.bits == 0) {
    return with_dtype(code.plain, [&](auto type) { return value_at<decltype(type)>(row, column); });
  }
  const uint8_t* block = row + column / kBlock * (2 * code.halves + code.bits * kBlock / 8);
  const uint8_t* codes = block + 2 * code.halves;
  const int place = column % kBlock;
  int index = 0;
  if (code.bits == 5) {
    index = (codes[place / 8] >> place % 8 & 1) << 4;
    codes += kBlock / 8;
  }
  index |= code.bits == 8 ? codes[place] : codes[place % 16] >> place / 16 * 4 & 15;
  const float level = code.levels[index] * (code.halves > 0 ? value_at<Float16>(block, 0) : 1.0f);
  return code.halves > 1 ? level + value_at<Float16>(block, 1) : level;
}

}  // namespace

class RowReader {
 public:
  RowReader(const RowJob& job, int threads)
      : job_(job), runs_(job.runs, job.runs + job.run_count), count_(threads) {
    try {
      for (int index = 0; index < threads; ++index) {
        threads_.emplace_back([this, index, row = std::vector<uint8_t>(job.row_bytes)]() mutable {
          index == 0 ? watch(row.data()) : help(row.data(), index <= kAheadThreads);
        });
      }
    } catch (...) {
      stop();
      throw;
    }
  }
  ~RowReader() { stop(); }

  int64_t batches_read() const { return batches_read_.load(std::memory_order_relaxed); }
  int32_t error() const { return error_.load(std::memory_order_acquire); }

  // For the time between the next request's answer and the request after it.
  void read_ahead(const int64_t* ids, int64_t count) {
    std::lock_guard lock(mutex_);
    ahead_.assign(std::make_reverse_iterator(ids + count), std::make_reverse_iterator(ids));
    ahead_after_ = static_cast<uint32_t>(requested()) + 1;
  }

 private:
  static constexpr int64_t kLeastBatch = 4, kMostBatch = 64;
  // A request never waits for these threads, and finds at most a batch of each in the drive's queue.
  static constexpr int64_t kAheadThreads = 4, kAheadBatch = 32;
  // The first layer runs while the rows are read, so the watcher need not spin and take a core.
  static constexpr std::chrono::microseconds kNap{20}, kIdleNap{4000};
  static constexpr std::chrono::seconds kIdleAfter{2};

  void stop() {
    {
      std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    opened_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  int32_t requested() const { return __atomic_load_n(job_.request, __ATOMIC_ACQUIRE); }
  int32_t answered() const { return __atomic_load_n(job_.done, __ATOMIC_ACQUIRE); }

  // One request is served at a time. If the sender gives up on it, its next one waits here.
  void watch(uint8_t* row) {
    Clock::time_point last = Clock::now() - kIdleAfter;
    while (!stopping_) {
      const int32_t number = requested();
      if (answered() != number_ || number == number_) {
        std::this_thread::sleep_for(Clock::now() - last < kIdleAfter ? kNap : kIdleNap);
        continue;
      }
      number_ = number;
      wanted_ = std::clamp<int64_t>(job_.request[1], 1, job_.max_rows);
      batch_ = std::clamp((wanted_ + count_ - 1) / count_, kLeastBatch, kMostBatch);
      const int64_t batches = (wanted_ + batch_ - 1) / batch_;
      {
        std::lock_guard lock(mutex_);
        tickets_.open(batches);
      }
      for (int64_t woken = 1; woken < std::min(batches, count_); ++woken) opened_.notify_one();
      work(row);
      last = Clock::now();
    }
  }

  void help(uint8_t* row, bool reads_ahead) {
    while (!stopping_) {
      work(row);
      std::unique_lock lock(mutex_);
      const auto is_due = [&] { return reads_ahead && may_read_ahead(); };
      opened_.wait(lock, [&] { return stopping_ || tickets_.available() || is_due(); });
      if (is_due()) cache_batch(std::move(lock), row);
    }
  }

  // Under the mutex.
  bool may_read_ahead() const {
    return !ahead_.empty() && requested() == ahead_after_ && answered() == ahead_after_;
  }

  // A row that cannot be read is left to the request that needs it, which reports the failure.
  void cache_batch(std::unique_lock<std::mutex> lock, uint8_t* row) {
    int64_t ids[kAheadBatch], count = 0;
    for (; count < kAheadBatch && !ahead_.empty(); ahead_.pop_back()) ids[count++] = ahead_.back();
    lock.unlock();
    Run places[kAheadBatch];
    if (!announce(ids, count, places)) return;
    for (int64_t index = 0; index < count; ++index) fill(places[index], row);
  }

  void work(uint8_t* row) {
    for (int64_t ticket; !stopping_ && (ticket = tickets_.claim()) != Tickets::kNone;) {
      const int32_t number = number_;
      read(ticket * batch_, std::min(batch_, wanted_ - ticket * batch_), row);
      batches_read_.fetch_add(1, std::memory_order_relaxed);
      if (tickets_.finish(1)) answer(number);
    }
  }

  void answer(int32_t number) {
    __atomic_store_n(job_.done, number, __ATOMIC_RELEASE);
    std::lock_guard lock(mutex_);
    if (may_read_ahead()) opened_.notify_all();
  }

  // Finds the rows and starts their reads. False if one is not in the table.
  bool announce(const int64_t* ids, int64_t count, Run* places) const {
    for (int64_t index = 0; index < count; ++index) {
      const int64_t id = ids[index];
      if (id < 0 || id / job_.run_rows >= job_.run_count) return false;
      const Run& run = runs_[id / job_.run_rows];
      places[index] = {run.start + id % job_.run_rows * job_.row_bytes, run.file};
#ifdef POSIX_FADV_WILLNEED
      posix_fadvise(run.file, places[index].start, job_.row_bytes, POSIX_FADV_WILLNEED);
#endif
    }
    return true;
  }

  void read(int64_t first, int64_t count, uint8_t* row) {
    Run places[kMostBatch];
    if (!announce(job_.ids + first, count, places)) return error_.store(kBeyondTheEnd);
    for (int64_t index = 0; index < count; ++index) {
      if (const int32_t failure = fill(places[index], row)) return error_.store(failure);
      with_dtype(job_.dtype, [&](auto type) {
        using F = decltype(type);
        auto* out = reinterpret_cast<typename F::Value*>(job_.rows) + (first + index) * job_.columns;
        for (int64_t column = 0; column < job_.columns; ++column) {
          out[column] = F::narrow(decode(job_.code, row, column) * job_.code.scale);
        }
      });
    }
  }

  int32_t fill(const Run& place, uint8_t* row) const {
    for (int64_t filled = 0; filled < job_.row_bytes;) {
      const ssize_t got = pread(place.file, row + filled, job_.row_bytes - filled, place.start + filled);
      if (got == 0) return kBeyondTheEnd;
      if (got < 0 && errno != EINTR) return errno;
      filled += std::max<ssize_t>(got, 0);
    }
    return 0;
  }

  const RowJob job_;
  const std::vector<Run> runs_;  // the job's, which need not outlive the constructor
  const int64_t count_;  // of threads
  // The open request. Only the watcher writes these, and only while no ticket is out.
  int32_t number_ = 0;
  int64_t wanted_ = 0, batch_ = 0;
  Tickets tickets_;
  // Under the mutex: the rows that are yet to be read ahead, the first last, and the request that they follow.
  std::vector<int64_t> ahead_;
  int32_t ahead_after_ = 0;
  std::atomic<int64_t> batches_read_{0};
  std::atomic<int32_t> error_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable opened_;
  std::vector<std::thread> threads_;
};

}  // namespace rimuru

using namespace rimuru;

RIMURU_API int32_t rimuru_rows_create(const RowJob* job, int32_t threads, RowReader** reader) {
#ifdef POSIX_FADV_RANDOM
  for (int64_t run = 0; run < job->run_count; ++run) {
    posix_fadvise(job->runs[run].file, 0, 0, POSIX_FADV_RANDOM);
  }
#endif
  return guarded([&] { return *reader = new RowReader(*job, threads), 0; });
}

RIMURU_API void rimuru_rows_destroy(RowReader* reader) { delete reader; }

RIMURU_API int32_t rimuru_rows_read_ahead(RowReader* reader, const int64_t* ids, int64_t count) {
  return guarded([&] { return reader->read_ahead(ids, count), 0; });
}

RIMURU_API int64_t rimuru_rows_progress(const RowReader* reader) { return reader->batches_read(); }

RIMURU_API int32_t rimuru_rows_error(const RowReader* reader) { return reader->error(); }
