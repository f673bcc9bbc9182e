// Dropout: its random numbers, and the cpu back end against float64 with the same ones.
#include "attention/dropout.hpp"

#include <algorithm>
#include <cmath>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

TEST(Dropout, DrawsAreThoseOfPhilox4x32With7Rounds) {
  using Words = std::array<unsigned, 4>;
  const auto philox = [](Words counter, uint64_t low_key, uint64_t high_key) {
    const uint64_t matrix = uint64_t{counter[2]} << 32 | counter[0];
    return std::to_array(Dropout::draw(high_key << 32 | low_key, matrix, counter[3], counter[1]).word);
  };
  // The known answers of Random123.
  EXPECT_EQ(philox({0, 0, 0, 0}, 0, 0), (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(philox({~0U, ~0U, ~0U, ~0U}, ~0U, ~0U), (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, 0xa4093822, 0x299f31d0),
            (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

TEST(Dropout, TheShareIsTheNearestStepBelowOne) {
  EXPECT_EQ(Dropout::with_probability(0.1).threshold, 6554U);
  EXPECT_EQ(Dropout::with_probability(1e-5).threshold, 1U);
  EXPECT_EQ(Dropout::with_probability(1 - 1e-9).threshold, 65535U);
}

TEST_P(Cpu, RandomCallsWithDropout) {
  for (unsigned seed = 100; seed < 120; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed);
    call.set_dropout(std::array{0.1, 0.5, 0.9}[call.pick(3)]);
    if (call.pick(2) == 0) add_random_mask(call, ANYATTN_BOOL);
    expect_exact(call);
  }
}

TEST_P(Cpu, DropoutKeepsTheSameWeightsForAnyThreads) {
  // With equal scores and one value for each key, the output shows each weight.
  TestCall call(dtype(), {.batch = 2, .heads = 2, .queries = 70, .keys = 512, .head_size = 1, .value_size = 512});
  call.set_scale(0);
  call.set_dropout(0.75);
  call.value.fill([](const Index& at) { return at[2] == at[3]; });
  const Values expected = exact_results(call).output;
  const auto dropped = double(std::count(expected.begin(), expected.end(), 0));
  EXPECT_NEAR(dropped / double(expected.size()), 0.75, 0.005);
  for (const int threads : {1, 3, 32}) {
    call.executor.threads = threads;
    call.forward();
    EXPECT_TRUE(call.output.values() == expected) << threads << " threads";
  }
}

TEST_P(Cpu, CertainDropoutGivesZeros) {
  TestCall call(dtype(), {.queries = 20, .keys = 30, .head_size = 8});
  call.set_dropout(1);
  expect_exact(call);
  for (const Values& values : run(call)) EXPECT_EQ(values, Values(values.size()));
}

}  // namespace
}  // namespace anyattn::test
