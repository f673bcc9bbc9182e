// Additive masks on the cpu back end: their gradient, and their very low entries.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

TEST_P(Cpu, TheMasksGradientInEveryBroadcastForm) {
  const Index full{2, 4, 70, 140};
  for (int form = 0; form < 16; ++form) {
    SCOPED_TRACE(form);
    TestCall call(dtype(), {full[0], full[1], full[2], full[3], 6, 5, 2}, Layout::contiguous, form);
    Index shape = full;
    for (size_t axis = 0; axis < 4; ++axis) shape[axis] = (form >> axis & 1) != 0 ? 1 : full[axis];
    call.set_mask(dtype(), shape, [&](const Index&) { return call.normal(); });
    call.want_mask_gradient(shape);
    // Without this, a gradient that is summed over the keys would be 0.
    std::generate_n(std::back_inserter(call.grad_lse), call.lse.size(), [&] { return call.normal(); });
    call.executor.threads = 1 + form % 5;
    expect_exact(call);
    const Values first = call.grad_mask.values();
    call.backward();
    EXPECT_TRUE(call.grad_mask.values() == first);
  }
}

TEST_P(Cpu, RandomCallsWithTheMasksGradient) {
  for (unsigned seed = 300; seed < 325; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed);
    add_random_mask(call, call.pick(2) == 0 ? dtype() : ANYATTN_FLOAT32);
    call.want_mask_gradient(random_mask_shape(call));
    if (call.pick(3) == 0) call.set_dropout(0.2);
    expect_exact(call);
  }
}

TEST_P(Cpu, TheMasksGradientWithEmptyAxes) {
  for (const Sizes& sizes : {Sizes{0, 2, 5, 6, 8}, Sizes{2, 0, 5, 6, 8}, Sizes{1, 1, 0, 6, 8}, Sizes{1, 1, 5, 0, 8}}) {
    for (const Index& shape : {Index{1, 1, 1, 1}, Index{sizes.batch, sizes.heads, sizes.queries, sizes.keys}}) {
      TestCall call(dtype(), sizes);
      call.executor.threads = 3;
      call.set_mask(dtype(), shape, [](const Index&) { return 0; });
      call.want_mask_gradient(shape);
      expect_exact(call);
    }
  }
}

double lowest(anyattn_dtype dtype) {
  if (dtype == ANYATTN_FLOAT32) return -FLT_MAX;
  return dtype == ANYATTN_FLOAT16 ? -65504 : -0x1.fep127;
}

/// Keys 128 to 255, which are a whole tile, and those from 300 on have the entry `low`.
TestCall call_with_low_keys(anyattn_dtype dtype, anyattn_dtype type, double low) {
  TestCall call(dtype, {.heads = 2, .queries = 100, .keys = 400, .head_size = 8});
  call.set_mask(type, {1, 1, 100, 400}, [&](const Index& at) { return at[3] / 128 == 1 || at[3] >= 300 ? low : 0; });
  return call;
}

TEST_P(Cpu, LowEntriesAreSkippedLikeMinusInfinity) {
  for (const anyattn_dtype type : {ANYATTN_FLOAT32, dtype()}) {
    TestCall hidden = call_with_low_keys(dtype(), type, -HUGE_VAL);
    const auto expected = run(hidden);
    for (const double low : {-10000.0, lowest(type)}) {
      TestCall call = call_with_low_keys(dtype(), type, low);
      EXPECT_TRUE(run(call) == expected) << low;
      // A NaN in the output's gradient reaches every key that is not skipped.
      call.grad_output.fill([](const Index&) { return NAN; });
      call.backward();
      for (const int64_t key : {0, 128, 255, 256, 299, 300, 399}) {
        EXPECT_EQ(std::isnan(call.grad_value.get({0, 1, key, 0})), call.mask.get({0, 0, 0, key}) == 0) << key;
      }
    }
  }
}

TEST_P(Cpu, LowEntriesCountWhereTheyChangeTheResult) {
  const std::function<void(TestCall&)> changes[] = {
      [](TestCall& call) {  // a score that outweighs its entry
        call.query.set({0, 1, 70, 0}, 200);
        call.key.set({0, 1, 130, 0}, 200);
      },
      [](TestCall& call) {  // a row that sees nothing else
        call.mask.fill(
            [&](const Index& at) { return at[2] == 70 && call.mask.get(at) == 0 ? -HUGE_VAL : call.mask.get(at); });
      },
      [](TestCall& call) {  // a row whose other entries are nearly as low
        call.mask.fill([&](const Index& at) {
          return at[2] == 70 && call.mask.get(at) == 0 ? -8188 : at[2] == 70 ? -8192 : call.mask.get(at);
        });
      },
      [](TestCall& call) {  // rows whose other keys lie outside the band
        call.mask.fill([](const Index& at) { return at[3] < 90 ? -10000 : 0; });
        call.options.flags |= ANYATTN_CAUSAL;
      },
  };
  for (const auto& change : changes) {
    SCOPED_TRACE(&change - changes);
    TestCall call = call_with_low_keys(dtype(), dtype(), -10000);
    change(call);
    expect_exact(call);
  }
}

TEST_P(Cpu, ANanBehindALowEntryShows) {
  for (const auto input : {&TestCall::key, &TestCall::value}) {
    TestCall call = call_with_low_keys(dtype(), dtype(), -10000);
    (call.*input).set({0, 1, 130, 0}, NAN);
    call.forward();
    EXPECT_FALSE(std::isnan(call.output.get({0, 0, 5, 0})));
    EXPECT_TRUE(std::isnan(call.output.get({0, 1, 5, 0})));
  }
}

}  // namespace
}  // namespace anyattn::test
