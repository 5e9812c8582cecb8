// Brings experts from the disk into the host store, on a call or on the GPU's request. disk.py loads this.
#include <condition_variable>
#include <deque>
#include <mutex>

#include "exports.h"
#include "pieces.h"
#include "store_directory.h"
#include "sync.h"

namespace rimuru {

// These three are mirrored in disk.py.
struct DiskMailbox {
  const uint32_t* request;
  uint32_t* done;
  const int32_t* wanted;  // [length]: an expert's number, or negative
  int64_t* homes;         // [length]
  int32_t length, address_unit;
};

struct StoredExperts {
  uint8_t* store;
  const int64_t* first_pieces;  // [experts + 1]
  const Piece* pieces;
  const Conversion* conversions;
  const StoredFile* files;
  ReadCall read;
};

struct PageRead {
  int64_t start;  // in the store
  int32_t expert;
  int32_t piece = -1, first_row = 0, end_row = 0;  // the share of it that one native thread takes
};

class Disk {
 public:
  Disk(const StoreShape& shape, const DiskMailbox& mailbox)
      : directory_(shape), mailbox_(mailbox), answerer_(&Disk::answer_mail, this) {}

  ~Disk() {
    stop();
    answerer_.join();
    for (std::thread& reader : readers_) reader.join();
  }

  // Without this, the caller's own threads must `take` the reads and `finish` them.
  void read_from(const StoredExperts& stored, int threads) {
    stored_ = stored;
    for (int i = 0; i < threads; ++i) {
      readers_.emplace_back([this] {
        PieceReader reader(stored_.read);
        for (PageRead read; take(read);) finish(read, guarded([&] { return read_rows(reader, read); }));
      });
    }
  }

  // Begins the reads that `experts` need, once all earlier ones have ended, and gives their pages' starts.
  int32_t ask(const std::vector<int32_t>& experts, bool used, int64_t* starts, double seconds) {
    std::unique_lock lock(mutex_);
    if (const int32_t status = await_reads(lock, seconds)) return status;
    std::vector<int32_t> absent;
    if (used) directory_.count_uses(experts);
    if (!directory_.place(experts, absent)) return status_ = kBadRequest;
    for (const int32_t expert : experts) *starts++ = directory_.start_of(expert);
    for (const int32_t expert : absent) enqueue({directory_.start_of(expert), expert}, absent.size());
    unfinished_ = queue_.size();
    if (unfinished_) queued_.notify_one();
    return kReady;
  }

  int32_t wait(double seconds) {
    std::unique_lock lock(mutex_);
    return await_reads(lock, seconds);
  }

  // False once it has been stopped.
  bool take(PageRead& read) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [&] { return !queue_.empty() || stopping_; });
    if (stopping_) return false;
    read = queue_.front();
    queue_.pop_front();
    const bool more = !queue_.empty();
    lock.unlock();
    for (int woken = 0; more && woken < 2; ++woken) queued_.notify_one();  // so that waking spreads as a tree
    return true;
  }

  void finish(const PageRead& read, int32_t status) {
    const std::lock_guard lock(mutex_);
    if (status_ == kReady && status != kReady) {
      status_ = status;
      failed_piece_ = read.piece;
    }
    ++finished_;
    if (--unfinished_ == 0 || status != kReady) changed_.notify_all();
  }

  void set_awake(bool awake) {
    const std::lock_guard lock(mutex_);
    if (awake_.exchange(awake) != awake) changed_.notify_all();
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    queued_.notify_all();
    changed_.notify_all();
  }

  int64_t bytes_read() const { return bytes_read_.load(); }

  int32_t failed_piece() const { return failed_piece_; }

 private:
  // Of a read. A few experts are cut finer, so that the disk has several reads at a time for them too.
  static constexpr int64_t kLeastBytes = 256 << 10, kMostBytes = 2 << 20;
  static constexpr std::chrono::milliseconds kSpinForRequests{5};
  static constexpr double kMailSeconds = 1;  // between looks at `stopping_`

  // `kBusy` if no read has ended in `seconds`.
  int32_t await_reads(std::unique_lock<std::mutex>& lock, double seconds) {
    const auto settled = [&] { return unfinished_ == 0 || status_ != kReady || stopping_; };
    for (int64_t seen = -1; !settled() && seen != finished_;) {
      seen = finished_;
      changed_.wait_for(lock, std::chrono::duration<double>(seconds), settled);
    }
    return status_ != kReady ? status_ : unfinished_ ? kBusy : kReady;
  }

  // `read` is all of one of `experts`.
  void enqueue(PageRead read, int64_t experts) {
    if (readers_.empty()) return queue_.push_back(read);
    const int64_t bytes = std::min(kLeastBytes * experts, kMostBytes);
    for (read.piece = stored_.first_pieces[read.expert]; read.piece < stored_.first_pieces[read.expert + 1];
         ++read.piece) {
      const Conversion& how = stored_.conversions[stored_.pieces[read.piece].conversion];
      const int64_t parts = std::clamp<int64_t>((how.rows / how.repeat * how.stride + bytes - 1) / bytes, 1, how.rows);
      for (int64_t part = 0; part < parts; ++part) {
        read.first_row = how.rows * part / parts;
        read.end_row = how.rows * (part + 1) / parts;
        queue_.push_back(read);
      }
    }
  }

  int32_t read_rows(PieceReader& reader, const PageRead& read) {
    const Piece& piece = stored_.pieces[read.piece];
    const int32_t status = reader.read(stored_.files[piece.file], piece.offset, stored_.conversions[piece.conversion],
                                       read.first_row, read.end_row, stored_.store + read.start);
    bytes_read_ += reader.take_bytes_read();
    return status;
  }

  // A request that fails is never answered, and the sender's wait runs out.
  void answer_mail() {
    Backoff backoff(kSpinForRequests);
    for (uint32_t taken = 0; !stopping_;) {
      if (!awake_) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return awake_ || stopping_; });
      } else if (const uint32_t sequence = __atomic_load_n(mailbox_.request, __ATOMIC_ACQUIRE);
                 sequence != taken) {
        taken = sequence;
        if (guarded([&] { return serve_mail(); }) == kReady) {
          __atomic_store_n(mailbox_.done, sequence, __ATOMIC_RELEASE);
        }
      } else {
        backoff.wait();
        continue;
      }
      backoff.reset();
    }
  }

  int32_t serve_mail() {
    std::vector<int32_t> experts, places;
    for (int32_t place = 0; place < mailbox_.length; ++place) {
      if (const int32_t expert = __atomic_load_n(mailbox_.wanted + place, __ATOMIC_RELAXED); expert >= 0) {
        experts.push_back(expert);
        places.push_back(place);
      }
    }
    std::vector<int64_t> starts(experts.size());
    int32_t status;
    while ((status = ask(experts, true, starts.data(), kMailSeconds)) == kBusy && !stopping_) continue;
    if (status != kReady) return status;
    for (size_t i = 0; i < starts.size(); ++i) mailbox_.homes[places[i]] = starts[i] / mailbox_.address_unit;
    while ((status = wait(kMailSeconds)) == kBusy && !stopping_) continue;
    return status;
  }

  StoreDirectory directory_;
  const DiskMailbox mailbox_;
  std::mutex mutex_;
  std::condition_variable queued_, changed_;
  std::deque<PageRead> queue_;
  int64_t unfinished_ = 0, finished_ = 0;  // reads
  int32_t status_ = kReady;
  std::atomic<int32_t> failed_piece_{-1};
  StoredExperts stored_{};
  std::atomic<bool> awake_{false}, stopping_{false};
  std::atomic<int64_t> bytes_read_{0};
  std::vector<std::thread> readers_;
  std::thread answerer_;  // last, since it runs at once
};

}  // namespace rimuru

using namespace rimuru;

RIMURU_API int32_t rimuru_disk_create(const StoreShape* shape, const DiskMailbox* mailbox, Disk** disk) {
  return guarded([&] { return *disk = new Disk(*shape, *mailbox), 0; });
}

RIMURU_API void rimuru_disk_stop(Disk* disk) { disk->stop(); }

RIMURU_API void rimuru_disk_destroy(Disk* disk) { delete disk; }

RIMURU_API int32_t rimuru_disk_read_from(Disk* disk, const StoredExperts* stored, int32_t threads) {
  return guarded([&] { return disk->read_from(*stored, threads), 0; });
}

RIMURU_API int32_t rimuru_disk_ask(Disk* disk, const int32_t* experts, int32_t count, bool used,
                                   int64_t* starts, double seconds) {
  return guarded([&] { return disk->ask({experts, experts + count}, used, starts, seconds); });
}

RIMURU_API int32_t rimuru_disk_wait(Disk* disk, double seconds) { return disk->wait(seconds); }

RIMURU_API bool rimuru_disk_take(Disk* disk, PageRead* read) { return disk->take(*read); }

RIMURU_API void rimuru_disk_finish(Disk* disk, const PageRead* read, int32_t status) { disk->finish(*read, status); }

RIMURU_API int32_t rimuru_disk_failed_piece(const Disk* disk) { return disk->failed_piece(); }

RIMURU_API void rimuru_disk_set_awake(Disk* disk, bool awake) { disk->set_awake(awake); }

RIMURU_API int64_t rimuru_disk_bytes_read(const Disk* disk) { return disk->bytes_read(); }
