// The process's identity and environment.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

namespace anyattn {

int process_id();

/// An environment variable's value, on Windows as UTF-8; empty if it is unset.
std::string_view environment(const char* name);

/// The cores that this process may run on.
int usable_cores();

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
