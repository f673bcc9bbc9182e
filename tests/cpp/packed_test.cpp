// Packed sequences on the cpu back end.
#include <cmath>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

TEST_P(Cpu, RandomPackedCalls) {
  for (unsigned seed = 200; seed < 250; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed, 1);
    pack_randomly(call);
    if (call.pick(3) == 0) call.set_dropout(0.3);
    expect_exact(call);
  }
}

TEST_P(Cpu, LongAndShortSequencesAreExactAndRepeatable) {
  TestCall call(dtype(), {.heads = 4, .queries = 600, .keys = 900, .head_size = 8, .kv_heads = 2});
  call.query_starts = {0, 0, 7, 410, 430, 470, 598, 598};
  call.key_starts = {3, 40, 61, 650, 650, 700, 850, 897};
  call.executor.threads = 3;
  expect_exact(call);
  const auto first = run(call);
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(run(call) == first);
}

TEST_P(Cpu, ASequenceCannotSpoilAnother) {
  TestCall call(dtype(), {.queries = 100, .keys = 100, .head_size = 8});
  call.query_starts = call.key_starts = {0, 45, 70, 98};
  const auto clean = run(call);
  const auto spoiled = [](int64_t token) { return (token >= 45 && token < 70) || token >= 98; };
  for (const Array* array : {&call.query, &call.key, &call.value, &call.grad_output}) {
    array->fill([&](const Index& at) { return spoiled(at[2]) ? NAN : array->get(at); });
  }
  const auto results = run(call);
  for (size_t i = 0; i < results.size(); ++i) {
    for (int64_t place = 0; place < 800; ++place) {
      const int64_t token = place / 8;
      const double value = results[i][place];
      ASSERT_TRUE(spoiled(token) && token < 98 ? std::isnan(value) : value == clean[i][place]) << i << ", " << token;
    }
  }
}

}  // namespace
}  // namespace anyattn::test
