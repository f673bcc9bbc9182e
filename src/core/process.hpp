// The process's identity and environment.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <string_view>

#if defined(_WIN32)
#include <process.h>
#else
#include <unistd.h>
#endif

namespace anyattn {

inline int process_id() { return getpid(); }

/// An environment variable's value; empty if it is unset.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// The process's one T. A forked child gets a new one, as the parent's threads and locks do not survive a fork. It is
/// never destroyed, because other threads may use it while the process exits.
template <class T>
T& per_process() {
  struct Owned {
    int owner = process_id();
    T value;
  };
  static std::atomic<Owned*> instance{nullptr};
  Owned* current = instance.load();
  if (current == nullptr || current->owner != process_id()) {
    auto fresh = std::make_unique<Owned>();
    if (instance.compare_exchange_strong(current, fresh.get())) current = fresh.release();
  }
  return current->value;
}

}  // namespace anyattn
