// How threads share out work and wait for each other.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace rimuru {

using Clock = std::chrono::steady_clock;

// Keeps a busy variable away from its neighbours. Processors fetch cache lines in pairs.
constexpr int kApart = 128;

// Hands out the numbers 0 to count - 1, each once and in order.
//
// A thread that holds a ticket keeps its round open, so it may read whatever was written before `open`
// until it calls `finish`. One that holds none touches only the counter. So nobody ever waits for a
// thread that is descheduled between tasks.
class Tickets {
 public:
  static constexpr int64_t kNone = -1;

  void open(int64_t count) {
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count, std::memory_order_release);
  }

  bool available() const { return unclaimed_.load(std::memory_order_relaxed) > 0; }

  int64_t claim() {
    const int64_t left = unclaimed_.fetch_sub(1, std::memory_order_acquire);
    return left > 0 ? count_ - left : kNone;
  }

  // True for the one caller that ends the round.
  bool finish(int64_t tickets) {
    return unfinished_.fetch_sub(tickets, std::memory_order_acq_rel) == tickets;
  }

 private:
  alignas(kApart) std::atomic<int64_t> unclaimed_{0};
  int64_t count_ = 0;
  alignas(kApart) std::atomic<int64_t> unfinished_{0};
};

// Waits ever more politely: it spins, then yields, then naps.
class Backoff {
 public:
  explicit Backoff(Clock::duration spin_for) : spin_for_(spin_for) {}

  void reset() { spins_ = 0; }

  void wait() {
    if (++spins_ % kSpinsPerLook != 0) return pause();
    const Clock::time_point now = Clock::now();
    if (spins_ == kSpinsPerLook) start_ = now;
    if (now - start_ < spin_for_) return;
    if (now - start_ < kYieldFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }

 private:
  static constexpr int kSpinsPerLook = 64;  // at the clock
  static constexpr std::chrono::milliseconds kYieldFor{50};
  static constexpr std::chrono::microseconds kNap{50};

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  Clock::duration spin_for_;
  Clock::time_point start_;
  int64_t spins_ = 0;
};

}  // namespace rimuru
