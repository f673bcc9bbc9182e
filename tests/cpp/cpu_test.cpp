// The cpu back end against float64, in each dtype on each instruction set.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <string>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

TEST_P(Cpu, HeadSizes) {
  for (const int size : {1, 7, 40, 64, 72, 80, 128, 160, 383, 512}) {
    SCOPED_TRACE(size);
    TestCall call(dtype(), {.queries = 101, .keys = size < 100 ? 133 : 77, .head_size = size}, Layout::padded);
    expect_exact(call);
  }
}

TEST_P(Cpu, EmptyAxes) {
  for (const Sizes& sizes :
       {Sizes{0, 2, 5, 6, 8}, Sizes{2, 0, 5, 6, 8}, Sizes{2, 0, 5, 6, 8, 8, 2}, Sizes{1, 1, 0, 300, 8},
        Sizes{1, 1, 300, 0, 8}, Sizes{1, 2, 5, 6, 0, 8}, Sizes{1, 2, 5, 6, 8, 0}}) {
    TestCall call(dtype(), sizes);
    call.executor.threads = 3;
    expect_exact(call);
  }
}

TEST_P(Cpu, RandomCalls) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed);
    if (call.pick(3) != 0) add_random_mask(call, std::array{ANYATTN_BOOL, ANYATTN_FLOAT32, dtype()}[call.pick(3)]);
    expect_exact(call);
  }
}

TEST_P(Cpu, EverySplitOfTheWorkIsExactAndRepeatable) {
  // Whole heads and a rest; many queries; many keys.
  for (const Sizes& sizes : {Sizes{1, 6, 200, 200, 8}, Sizes{1, 1, 1500, 77, 8}, Sizes{1, 1, 5, 2500, 8}}) {
    TestCall call(dtype(), sizes);
    call.options.flags |= ANYATTN_DETERMINISTIC;
    call.executor.threads = 5;
    expect_exact(call);
    const auto first = run(call);
    for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(run(call) == first);
  }
}

TEST_P(Cpu, ItemsThatTakeTurnsAreExact) {
  // Copies of these wide gradients for each thread would be too large. The window keeps the reference quick.
  for (const Sizes& sizes : {Sizes{1, 1, 1500, 700, 512}, Sizes{1, 1, 900, 2000, 512, 8}}) {
    TestCall call(dtype(), sizes);
    call.set_window(3, 2);
    call.executor.threads = 16;
    expect_exact(call);
  }
}

TEST_P(Cpu, RowsWithNoVisibleKeyGiveZeros) {
  TestCall call(dtype(), {.queries = 8, .keys = 8, .head_size = 8});
  call.set_mask(ANYATTN_BOOL, {1, 1, 8, 8}, [](const Index& at) { return at[2] < 4 && at[3] < 4; });
  expect_exact(call);
  for (const Values& values : run(call)) EXPECT_EQ(Values(values.begin() + 32, values.end()), Values(32));
}

TEST_P(Cpu, TheLowestFiniteMaskAbsorbsScores) {
  TestCall call(dtype(), {.queries = 40, .keys = 441, .head_size = 16});
  call.set_mask(ANYATTN_FLOAT32, {1, 1, 40, 441},
                [](const Index& at) { return at[3] < 128 || at[2] == 7 ? -FLT_MAX : 0; });
  for (const int threads : {1, 2}) {
    call.executor.threads = threads;
    expect_exact(call);
    EXPECT_EQ(call.lse[7], -FLT_MAX);
    EXPECT_NEAR(call.lse_residual[7], std::log(441), 1e-6);
  }
}

TEST_P(Cpu, HiddenKeysCannotSpoilAnything) {
  const auto hidden = [](int64_t key) { return key % 7 == 3 || key >= 140; };
  for (const int64_t mask_rows : {1, 37}) {
    for (const double softcap : {0.0, 5.0}) {
      TestCall call(dtype(), {.queries = 37, .keys = 150, .head_size = 24});
      call.options.softcap = softcap;
      call.set_mask(ANYATTN_BOOL, {1, 1, mask_rows, 150}, [&](const Index& at) { return !hidden(at[3]); });
      const auto clean = run(call);
      call.value.fill([&](const Index& at) { return hidden(at[2]) ? 100 : call.value.get(at); });
      for (const double spoiler : {NAN, INFINITY}) {
        call.key.fill([&](const Index& at) { return hidden(at[2]) ? spoiler : call.key.get(at); });
        EXPECT_TRUE(run(call) == clean);
      }
    }
  }
}

TEST_P(Cpu, ANanThatIsSeenShows) {
  TestCall call(dtype(), {.queries = 300, .keys = 300, .head_size = 8});
  call.options.flags |= ANYATTN_CAUSAL;
  call.executor.threads = 16;
  call.query.set({0, 0, 5, 1}, NAN);
  call.key.set({0, 0, 250, 2}, NAN);
  run(call);
  for (int64_t row = 0; row < 300; ++row) {
    const bool spoiled = row == 5 || row >= 250;
    EXPECT_EQ(std::isnan(call.output.get({0, 0, row, 0})), spoiled) << row;
    EXPECT_EQ(std::isnan(call.lse[row]), spoiled) << row;
    EXPECT_EQ(std::isnan(call.grad_query.get({0, 0, row, 0})), spoiled) << row;
  }
  EXPECT_TRUE(std::isnan(call.grad_key.get({0, 0, 3, 0})));
  EXPECT_TRUE(std::isnan(call.grad_value.get({0, 0, 3, 0})));
}

TEST_P(Cpu, VeryNegativeScores) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    const int64_t length = seed % 2 == 0 ? 192 : 64;
    TestCall call(dtype(), {.queries = length, .keys = length, .head_size = 64}, Layout::contiguous, seed);
    call.query.fill([&](const Index& at) { return at[3] == 0 ? 1 : 0.1 * call.normal(); });
    call.key.fill([&](const Index& at) { return at[3] == 0 ? -960 : 0.1 * call.normal(); });
    call.set_mask(ANYATTN_BOOL, {1, 1, length, length}, [&](const Index& at) { return seed >= 6 || at[3] <= at[2]; });
    expect_exact(call);
  }
}

TEST_P(Cpu, ABackwardOverSomeKeysTakesTheMergedOutputAndLse) {
  TestCall call(dtype(), {.queries = 70, .keys = 200, .head_size = 16});
  const Results exact = exact_results(call);
  const Results plain = plain_results(call);
  call.forward();
  constexpr int64_t kKeys = 100;
  call.grad_key = Array(dtype(), {1, 1, kKeys, 16});
  call.key.raw.shape[2] = call.value.raw.shape[2] = call.grad_value.raw.shape[2] = kKeys;
  call.backward();
  const auto first_keys = [](const Values& values) { return Values(values.begin(), values.begin() + kKeys * 16); };
  expect_close("grad_key", call.grad_key, first_keys(exact.grad_key), first_keys(plain.grad_key), dtype());
}

TEST_P(Cpu, HugeScores) {
  TestCall call(dtype(), {.queries = 100, .keys = 200, .head_size = 64});
  call.set_scale(1e12 / 3);
  for (const Values& values : run(call)) EXPECT_TRUE(std::isfinite(errors(values, Values(values.size())).typical));
  EXPECT_TRUE(call.output.values() == exact_results(call).output);
}

TEST_P(Cpu, OneKeyGivesItsValueBitForBit) {
  // Every exponent of the dtype, fp16's subnormal numbers included.
  const int limit = dtype() == ANYATTN_FLOAT16 ? 24 : 120;
  TestCall call(dtype(), {.queries = 1, .keys = 1, .head_size = 4, .value_size = 500});
  call.value.fill(
      [&](const Index& at) { return std::ldexp(1.3 - double(at[3] % 2) * 3, int(at[3]) % (2 * limit) - limit); });
  call.forward();
  EXPECT_TRUE(call.output.values() == call.value.values());
}

TEST_P(Cpu, OneKeyGivesTheScoresNoGradient) {
  TestCall call(dtype(), {.queries = 20, .keys = 1, .head_size = 4, .value_size = 500});
  run(call);
  EXPECT_EQ(call.grad_query.values(), Values(80));
  EXPECT_EQ(call.grad_key.values(), Values(4));
}

TEST_P(Cpu, LseAndItsResidualAreOptional) {
  TestCall call(dtype(), {.queries = 50, .keys = 60, .head_size = 16});
  const Results exact = exact_results(call);
  const Results plain = plain_results(call);
  TestCall bare = call;
  bare.lse = std::vector<float>();
  bare.lse_residual = std::vector<float>();
  bare.forward();
  expect_close("output", bare.output, exact.output, plain.output, dtype());
  call.lse_residual = std::vector<float>();
  run(call);
  expect_close("grad_key", call.grad_key, exact.grad_key, plain.grad_key, dtype());
}

TEST_P(Cpu, OffsetsPast32Bits) {
  constexpr int64_t kStride = int64_t{1} << 24;
  const auto memory = sparse_rows(516, 4096, kStride * 2);  // for elements of two bytes and of four
  if (memory == nullptr) GTEST_SKIP() << "cannot reserve 17 GB of address space";
  TestCall call(dtype(), {.queries = 258, .keys = 258, .head_size = 8});
  call.set_mask(ANYATTN_FLOAT32, {1, 1, 258, 258}, [&](const Index&) { return call.normal(); });
  const auto expected = run(call);
  auto* next = static_cast<float*>(memory.get());
  for (Array* array : {&call.query, &call.key, &call.value, &call.grad_output, &call.output, &call.grad_query,
                       &call.grad_key, &call.grad_value, &call.mask}) {
    const Array original = *array;
    array->raw.data = next;
    array->raw.strides[2] = kStride;
    array->fill([&](const Index& at) { return original.get(at); });
    next += 8;
  }
  EXPECT_TRUE(run(call) == expected);
}

TEST_P(Cpu, LongSequencesNeedLittleMemory) {
  constexpr int64_t kTokens = 30000;
  TestCall call(dtype(), {.head_size = 40});
  for (Array* array : {&call.query, &call.key, &call.value, &call.grad_output, &call.output, &call.grad_query,
                       &call.grad_key, &call.grad_value}) {
    array->raw.shape[2] = kTokens;  // measuring reads no data
  }
  const anyattn_problem problem = call.problem();
  const anyattn_forward_tensors forward = call.forward_tensors();
  const anyattn_backward_tensors backward = call.backward_tensors();
  for (const int threads : {1, 2, 16, 64}) {
    call.executor.threads = threads;
    const anyattn_context context = call.context();
    size_t forward_bytes = 0;
    size_t backward_bytes = 0;
    ASSERT_EQ(anyattn_forward_workspace(&problem, &forward, &context, &forward_bytes), ANYATTN_OK);
    ASSERT_EQ(anyattn_backward_workspace(&problem, &backward, &context, &backward_bytes), ANYATTN_OK);
    // With 24 MiB of outputs and gradients, this stays under 80 MiB.
    EXPECT_LT(std::max(forward_bytes, backward_bytes), size_t{48} << 20) << threads << " threads";
  }
}

}  // namespace
}  // namespace anyattn::test
