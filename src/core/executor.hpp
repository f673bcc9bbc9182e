// Runs CPU work on the caller's threads, or on a built-in pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "anyattn/anyattn.h"

namespace anyattn {

class Executor {
 public:
  explicit Executor(const anyattn_executor& raw);

  int threads() const;

  /// Calls body(item, worker) for each item in [0, items), handing items out in rising order. Calls that run at the
  /// same time have different values of `worker`, all below threads(). The body must not throw.
  template <class Body>
  void for_each(int64_t items, const Body& body) const {
    struct Shared {
      const Body& body;
      int64_t items;
      std::atomic<int64_t> next_item{0};
      std::atomic<int> next_worker{0};
    } shared{body, items};
    const auto task = [](void* argument) {
      Shared& state = *static_cast<Shared*>(argument);
      const int worker = state.next_worker++;
      for (int64_t item = state.next_item++; item < state.items; item = state.next_item++) state.body(item, worker);
    };
    run(int(std::min<int64_t>(items, threads())), task, &shared);
  }

 private:
  void run(int count, void (*task)(void*), void* argument) const;

  anyattn_executor raw_;
};

}  // namespace anyattn
