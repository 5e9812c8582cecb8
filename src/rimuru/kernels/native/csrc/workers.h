// The threads, and the two ways in which work reaches them: a call, or the mailbox.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "expert_job.h"
#include "read_job.h"
#include "team.h"

namespace rimuru {

// Mirrored in library.py.
struct Mailbox {
  const uint32_t* header;  // sequence, tokens, page class
  uint32_t* done;
  Request payload;
};

// `serve`, `multiply`, `time_reads` and the destructor must not overlap each other.
class Workers {
 public:
  Workers(const Shape* shapes, int classes, InstructionSet set, int threads) : count_(threads) {
    for (int i = 0; i < classes; ++i) experts_.emplace_back(shapes[i], set, threads);
  }

  ~Workers() { stop(); }

  // A request that is already waiting is answered too.
  void serve(const Mailbox& mailbox) {
    stop();
    mailbox_ = mailbox;
    taken_.store(__atomic_load_n(mailbox.done, __ATOMIC_ACQUIRE));
    start();
  }

  void set_awake(bool awake) {
    if (awake_.load() != awake) announce(awake_, awake);
  }

  double busy_seconds() const { return std::chrono::duration<double>(Clock::duration(busy_.load())).count(); }

  Verdict multiply(const Request& request, const Team& team) {
    ExpertJob* job = job_of(request);
    if (!job) return Verdict::kBadClass;
    Verdict verdict;
    call(*job, team, [&] {
      verdict = job->accept(request);
      return verdict == Verdict::kAccepted && job->advance();
    });
    return verdict;
  }

  double time_reads(const char* buffer, int64_t bytes, const Team& team) {
    call(reads_, team, [&] { return reads_.start(buffer, bytes), true; });
    return reads_.seconds();
  }

 private:
  static constexpr std::chrono::milliseconds kSpinForRequests{5};
  static constexpr std::chrono::microseconds kSpinForTeam{200};

  ExpertJob* job_of(const Request& request) {
    return uint32_t(request.page_class) < experts_.size() ? &experts_[request.page_class] : nullptr;
  }

  ExpertJob* available_job() {
    for (ExpertJob& job : experts_) {
      if (job.available()) return &job;
    }
    return nullptr;
  }

  void start() {
    try {
      while (std::ptrdiff_t(threads_.size()) < count_)
        threads_.emplace_back(&Workers::loop, this, threads_.size());
    } catch (...) {
      stop();
      throw;
    }
  }

  // Lets a request in progress finish first.
  void stop() {
    announce(stopping_, true);
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_.store(false);
  }

  void announce(std::atomic<bool>& flag, bool value) {
    {
      const std::lock_guard lock(mutex_);
      flag.store(value);
    }
    changed_.notify_all();
  }

  bool try_occupy() {
    return !occupied_.load(std::memory_order_relaxed) && !occupied_.exchange(true, std::memory_order_acquire);
  }

  // `open` sets the job up, and says whether it has anything to do.
  template <class Job, class Open>
  void call(Job& job, const Team& team, Open open) {
    const bool borrow = threads_.empty() && team.threads >= count_;
    if (!borrow) start();
    for (Backoff backoff(kSpinForTeam); !try_occupy();) backoff.wait();
    if (borrow) {
      if (open()) run_on_team(job, team);
    } else {
      announce(calling_, true);
      if (!open()) calling_.store(false);
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return !calling_.load(); });
    }
    occupied_.store(false, std::memory_order_release);
  }

  template <class Job>
  void run_on_team(Job& job, const Team& team) {
    std::atomic<int> arrivals{0};
    std::atomic<bool> complete{false};
    team.run([&] {
      const int thread = arrivals.fetch_add(1, std::memory_order_relaxed);
      for (Backoff backoff(kSpinForTeam); thread < count_ && !complete.load();) {
        if (!job.available()) {
          backoff.wait();
        } else if (job.work(thread)) {
          complete.store(true);
        }
      }
    });
  }

  void loop(int thread) {
    Backoff backoff(kSpinForRequests);
    uint32_t last_taken = taken_.load();
    while (true) {
      if (ExpertJob* job = available_job()) {
        if (job->work(thread)) complete();
      } else if (reads_.available()) {
        if (reads_.work(thread)) complete();
      } else if (stopping_.load()) {
        return;
      } else if (!wanted()) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return wanted() || stopping_.load(); });
      } else if (const uint32_t taken = taken_.load(std::memory_order_relaxed); taken != last_taken) {
        last_taken = taken;  // even a request that others served shows that more are coming
      } else if (!take_mail()) {
        backoff.wait();
        continue;
      }
      backoff.reset();
    }
  }

  bool wanted() const { return calling_.load() || (awake_.load() && mailbox_.header); }

  // `awake_` is read after the sequence, so a request posted after the workers were put to sleep stays put.
  bool has_mail(uint32_t& sequence) const {
    if (!mailbox_.header) return false;
    sequence = __atomic_load_n(mailbox_.header, __ATOMIC_ACQUIRE);
    return sequence != taken_.load(std::memory_order_relaxed) && awake_.load();
  }

  bool take_mail() {
    uint32_t sequence;
    if (!has_mail(sequence) || !try_occupy()) return false;
    if (has_mail(sequence)) {  // another thread may have served it between the look and the lock
      taken_.store(sequence, std::memory_order_relaxed);
      taken_at_ = Clock::now();
      Request request = mailbox_.payload;
      request.tokens = __atomic_load_n(mailbox_.header + 1, __ATOMIC_RELAXED);
      request.page_class = __atomic_load_n(mailbox_.header + 2, __ATOMIC_RELAXED);
      if (ExpertJob* job = job_of(request); job && job->accept(request) == Verdict::kAccepted) {
        if (!job->advance()) complete();
        return true;
      }
    }
    occupied_.store(false, std::memory_order_release);
    return true;
  }

  void complete() {
    if (calling_.load()) return announce(calling_, false);
    busy_.fetch_add((Clock::now() - taken_at_).count(), std::memory_order_relaxed);
    __atomic_store_n(mailbox_.done, taken_.load(std::memory_order_relaxed), __ATOMIC_RELEASE);
    occupied_.store(false, std::memory_order_release);
  }

  const int count_;
  std::deque<ExpertJob> experts_;  // by page class
  ReadJob reads_;
  std::vector<std::thread> threads_;  // started when first needed
  std::mutex mutex_;
  std::condition_variable changed_;

  // Polled all the time, and seldom written.
  alignas(kApart) Mailbox mailbox_{};
  std::atomic<bool> awake_{false}, calling_{false}, stopping_{false};

  // Whoever sets `occupied_` may set up a job. It stays set until that job is complete.
  alignas(kApart) std::atomic<bool> occupied_{false};
  std::atomic<uint32_t> taken_{0};  // the last sequence picked up, whether answered or refused

  alignas(kApart) Clock::time_point taken_at_;
  std::atomic<Clock::rep> busy_{0};
};

}  // namespace rimuru
