// Brings experts from the disk into the host store, on a call or on the GPU's request. disk.py loads this.
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "exports.h"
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

struct PageFile {
  char* store;
  const int64_t* offsets;  // [experts + 1]: where each one's page starts in the file
  int64_t bytes, modified_ns;
  int32_t descriptor;
};

struct PageRead {
  int64_t start;  // in the store
  int32_t expert;
};

// Any positive status is an errno. All but `kReady` and `kBusy` are final.
enum Status : int32_t { kReady = 0, kBusy = -2, kBadRequest = -3, kShortRead = -4, kFileChanged = -5 };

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
  void read_from(const PageFile& file, int threads) {
    for (int i = 0; i < threads; ++i) {
      readers_.emplace_back([this, file] {
        for (PageRead read; take(read);) finish(read_page(file, read));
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
    for (const int32_t expert : absent) {
      queue_.push_back({directory_.start_of(expert), expert});
      queued_.notify_one();
    }
    unfinished_ = absent.size();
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
    return true;
  }

  void finish(int32_t status) {
    const std::lock_guard lock(mutex_);
    if (status_ == kReady) status_ = status;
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

 private:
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

  // A write stamps the file before it changes any byte, so an unchanged stamp afterwards proves a read.
  int32_t read_page(const PageFile& file, const PageRead& read) {
    const int64_t offset = file.offsets[read.expert], length = file.offsets[read.expert + 1] - offset;
    char* const page = file.store + read.start;
    int32_t status = kReady;
    for (int64_t done = 0; done < length && status == kReady;) {
      const ssize_t count = pread(file.descriptor, page + done, length - done, offset + done);
      if (count > 0) {
        done += count;
      } else if (count == 0 || errno != EINTR) {
        status = count == 0 ? kShortRead : errno;
      }
    }
    struct stat now;
    if (fstat(file.descriptor, &now) != 0) return errno;
    const int64_t modified_ns = now.st_mtim.tv_sec * 1'000'000'000LL + now.st_mtim.tv_nsec;
    if (now.st_size != file.bytes || modified_ns != file.modified_ns) return kFileChanged;
    bytes_read_ += length;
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

RIMURU_API int32_t rimuru_disk_read_from(Disk* disk, const PageFile* file, int32_t threads) {
  return guarded([&] { return disk->read_from(*file, threads), 0; });
}

RIMURU_API int32_t rimuru_disk_ask(Disk* disk, const int32_t* experts, int32_t count, bool used,
                                   int64_t* starts, double seconds) {
  return guarded([&] { return disk->ask({experts, experts + count}, used, starts, seconds); });
}

RIMURU_API int32_t rimuru_disk_wait(Disk* disk, double seconds) { return disk->wait(seconds); }

RIMURU_API bool rimuru_disk_take(Disk* disk, PageRead* read) { return disk->take(*read); }

RIMURU_API void rimuru_disk_finish(Disk* disk, int32_t status) { disk->finish(status); }

RIMURU_API void rimuru_disk_set_awake(Disk* disk, bool awake) { disk->set_awake(awake); }

RIMURU_API int64_t rimuru_disk_bytes_read(const Disk* disk) { return disk->bytes_read(); }
