// The built-in thread pool, and a caller's own executor.
#include "core/executor.hpp"

#include <gtest/gtest.h>

#include <cfenv>
#include <cfloat>
#include <latch>
#include <thread>

#include "call.hpp"

#if !defined(_WIN32)
#include <sys/wait.h>
#include <unistd.h>
#endif

namespace anyattn::test {
namespace {

/// Whether each item runs once, on a worker that runs nothing else meanwhile.
bool covers_items(int threads, int items) {
  std::vector<std::atomic<int>> runs(items);
  std::vector<std::atomic<bool>> busy(threads);
  std::atomic<bool> clashed = false;
  Executor({.threads = threads}).for_each(items, [&](int64_t item, int worker) {
    if (busy.at(worker).exchange(true)) clashed = true;
    ++runs.at(item);
    busy[worker] = false;
  });
  return !clashed && std::all_of(runs.begin(), runs.end(), [](const auto& count) { return count == 1; });
}

TEST(Pool, RunsEachItemOnce) {
  for (const int threads : {1, 2, 7}) {
    for (const int items : {0, 1, 3, 1000}) EXPECT_TRUE(covers_items(threads, items));
  }
}

TEST(Pool, RunsItemsAtTheSameTime) {
  std::latch together(4);
  std::array<int, 4> workers{};
  Executor({.threads = 4}).for_each(4, [&](int64_t item, int worker) {
    workers[item] = worker;
    together.arrive_and_wait();
  });
  std::sort(workers.begin(), workers.end());
  EXPECT_EQ(workers, (std::array{0, 1, 2, 3}));
}

TEST(Pool, ServesSeveralCallers) {
  std::array<std::thread, 3> callers;
  for (std::thread& caller : callers) {
    caller = std::thread([] {
      for (int repeat = 0; repeat < 50; ++repeat) EXPECT_TRUE(covers_items(3, 20));
    });
  }
  for (std::thread& caller : callers) caller.join();
}

#if !defined(_WIN32)
TEST(Pool, WorksInAForkedChild) {
  ASSERT_TRUE(covers_items(3, 100));
  const pid_t child = fork();
  if (child == 0) _exit(covers_items(3, 100) ? 0 : 1);
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}
#endif

/// Runs the tasks one after another, and records how many it was given each time.
void run_serially(void* counts, int32_t count, void (*task)(void*), void* argument) {
  static_cast<std::vector<int>*>(counts)->push_back(count);
  for (int i = 0; i < count; ++i) task(argument);
}

TEST(CustomExecutor, GetsWorkForEveryThreadAtOneHead) {
  constexpr int kThreads = 8;
  for (const Sizes& sizes : {Sizes{1, 1, 800, 800, 8}, Sizes{1, 1, 800, 77, 8}, Sizes{1, 1, 3, 2100, 8}}) {
    TestCall call(ANYATTN_FLOAT32, sizes);
    call.executor.threads = kThreads;
    call.forward();
    call.backward();
    const auto expected = std::array{call.output.values(), call.grad_query.values(), call.grad_key.values()};

    std::vector<int> counts;
    call.executor = {run_serially, &counts, kThreads};
    for (const auto pass : {&TestCall::forward, &TestCall::backward}) {
      counts.clear();
      (call.*pass)();
      ASSERT_FALSE(counts.empty());
      EXPECT_EQ(*std::max_element(counts.begin(), counts.end()), kThreads);
    }
    EXPECT_TRUE(expected == (std::array{call.output.values(), call.grad_query.values(), call.grad_key.values()}));
  }
}

TEST(CallingThread, KeepsItsFloatingPointMode) {
  TestCall call(ANYATTN_FLOAT32, {1, 1, 20, 20, 8});
  call.set_scale(0.25);
  call.forward();
  const Values expected = call.output.values();
  std::fesetround(FE_UPWARD);
  call.forward();
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(call.output.values() == expected);
  const volatile float smallest = FLT_MIN;
  EXPECT_GT(smallest / 2, 0);
}

#if defined(__x86_64__) || defined(_M_X64) || defined(__aarch64__) || defined(_M_ARM64)
TEST(EveryThread, TakesSubnormalNumbersAsZero) {
  TestCall call(ANYATTN_FLOAT32, {1, 8, 200, 1, 8});
  call.executor.threads = 4;
  call.value.fill([](const Index&) { return FLT_MIN / 2; });
  ASSERT_GT(call.value.get({}), 0);
  call.forward();
  EXPECT_EQ(call.output.values(), Values(size_t{8} * 200 * 8));
}
#endif

}  // namespace
}  // namespace anyattn::test
