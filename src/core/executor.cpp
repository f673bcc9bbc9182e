#include "core/executor.hpp"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/error.hpp"
#include "core/process.hpp"

namespace anyattn {
namespace {

/// Runs one batch of tasks at a time. The calling thread takes tasks too.
class ThreadPool {
 public:
  void run(int count, void (*task)(void*), void* argument) {
    const std::lock_guard one_batch(batch_mutex_);
    std::unique_lock lock(mutex_);
    for (; helpers_ < count - 1; ++helpers_) std::thread([this] { serve(); }).detach();
    task_ = task;
    argument_ = argument;
    unclaimed_ = unfinished_ = count;
    work_.notify_all();
    drain(lock);
    done_.wait(lock, [this] { return unfinished_ == 0; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [this] { return unclaimed_ > 0; });
      drain(lock);
    }
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    while (unclaimed_ > 0) {
      --unclaimed_;
      lock.unlock();
      task_(argument_);
      lock.lock();
      if (--unfinished_ == 0) done_.notify_one();
    }
  }

  std::mutex batch_mutex_, mutex_;
  std::condition_variable work_, done_;
  void (*task_)(void*) = nullptr;
  void* argument_ = nullptr;
  int helpers_ = 0, unclaimed_ = 0, unfinished_ = 0;
};

}  // namespace

Executor::Executor(const anyattn_executor& raw) : raw_(raw) {
  if (raw.threads < 0) fail("executor.threads is ", raw.threads, "; it must be positive, or 0 for every core");
}

int Executor::threads() const {
  static const int cores = usable_cores();
  return raw_.threads > 0 ? raw_.threads : cores;
}

void Executor::run(int count, void (*task)(void*), void* argument) const {
  if (count <= 1) {
    task(argument);
  } else if (raw_.run != nullptr) {
    raw_.run(raw_.self, count, task, argument);
  } else {
    per_process<ThreadPool>().run(count, task, argument);
  }
}

}  // namespace anyattn
