// The OpenMP threads of the calling thread. They spin for a while after each parallel region, so a
// caller that alternates between torch and us does better to lend them than to have ours compete.
#pragma once

#include <cstdint>

namespace rimuru {

// Mirrored in library.py.
struct Team {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);  // GOMP_parallel
  int32_t threads;  // 0: there is no team

  // The whole team enters even where fewer threads are wanted: libgomp ends those that a region leaves out.
  template <class Body>
  void run(Body body) const {
    if (threads == 0) return body();
    parallel([](void* argument) { (*static_cast<Body*>(argument))(); }, &body, threads, 0);
  }
};

}  // namespace rimuru
