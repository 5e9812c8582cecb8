// What the functions of the C interface share.
#pragma once

#include <cstdint>
#include <exception>

#define RIMURU_API extern "C" __attribute__((visibility("default")))

namespace rimuru {

// What a call returns when memory or threads ran out. Exceptions must not cross the interface.
constexpr int32_t kNoResources = -1;

template <class Call>
auto guarded(Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception&) {
    return kNoResources;
  }
}

}  // namespace rimuru
