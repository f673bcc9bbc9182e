// What keeps the backward accurate: centred keys, the residuals, and what it does where a caller gives less.
#include <cmath>

#include "attention/backward.hpp"
#include "attention/validate.hpp"
#include "cpu/attention/backend.hpp"
#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

double relative_error(const Values& values, const Values& exact) {
  return errors(values, exact).typical / typical_size(exact);
}

TestCall offset_call(anyattn_dtype dtype, int64_t keys = 600) {
  TestCall call(dtype, {.queries = 40, .keys = keys, .head_size = 36});
  make_offset_inputs(call);
  return call;
}

TEST_P(Cpu, OffsetsStayOutOfTheGradients) {
  for (const int threads : {1, 4}) {  // with 4, the forward splits the keys
    for (const double softcap : {0, 30}) {
      TestCall call = offset_call(dtype());
      call.executor.threads = threads;
      call.options.softcap = softcap;
      const auto results = run(call);
      const Results exact = exact_results(call);
      EXPECT_LT(relative_error(results[1], exact.grad_query), 0.01) << threads << ", " << softcap;
      EXPECT_LT(relative_error(results[2], exact.grad_key), 0.01) << threads << ", " << softcap;
    }
  }
}

TEST_P(Cpu, CentringChangesOnlyTheQueriesGradient) {
  TestCall call = offset_call(dtype());
  call.options.flags = ANYATTN_NO_CENTRING;
  const auto uncentred = run(call);
  call.options.flags = ANYATTN_CENTRE_KEYS;
  const auto centred = run(call);
  const Values exact = exact_results(call).grad_query;
  EXPECT_LT(errors(centred[1], exact).typical, errors(uncentred[1], exact).typical);
  for (const int other : {0, 2, 3}) EXPECT_TRUE(centred[other] == uncentred[other]) << other;
}

TEST_P(Cpu, HugeKeysDoNotSpoilRowsThatCannotSeeThem) {
  for (const int64_t clean : {20, 150, 199}) {
    TestCall call(dtype(), {.queries = 200, .keys = 200, .head_size = 16});
    call.options.flags = ANYATTN_CAUSAL | ANYATTN_CENTRE_KEYS;
    call.key.fill([&](const Index& at) { return at[2] < clean ? call.normal() : 6e4; });
    Values found = run(call)[1], exact = exact_results(call).grad_query;
    found.resize(clean * 16);
    exact.resize(clean * 16);
    EXPECT_LT(relative_error(found, exact), 0.01) << clean;
  }
}

TEST_P(Cpu, MissingResidualsChangeNoBit) {
  for (unsigned seed = 500; seed < 512; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed);
    call.set_mask(ANYATTN_FLOAT32, {1, 1, call.sizes.queries, call.sizes.keys},
                  [&](const Index& at) { return at[2] % 5 == 1 ? -1e30 : call.normal(); });
    if (seed % 4 == 0) call.set_dropout(0.2);
    const auto expected = run(call);
    if (seed % 3 != 0) call.lse_residual.clear();
    if (seed % 3 != 1) call.output_residual.clear();
    EXPECT_TRUE(run(call) == expected);
  }
}

/// As after a forward in FP8 that was not told of its backward.
TEST_P(Cpu, ResultsOfAnotherPrecisionAreNotRead) {
  TestCall call = offset_call(dtype());
  const auto expected = run(call);
  call.output.fill([](const Index&) { return 1; });
  std::fill(call.lse.begin(), call.lse.end(), 1);
  call.grad_query.fill([](const Index&) { return NAN; });
  std::vector<std::byte> workspace(1 << 20);
  const Context context{{sizeof(anyattn_context), workspace.data(), workspace.size(), nullptr, call.executor}, false};
  const Problem problem = validate(call.problem());
  run_backward(cpu::backend(), problem, validate(problem, call.backward_tensors()), context, /*other_precision=*/true);
  EXPECT_TRUE(call.grad_query.values() == expected[1]);
}

/// A ring gives each part's backward the output and lse over all keys. The last part shows the first rows nothing.
TEST_P(Cpu, MergedResultsGiveEachPartItsShareOfTheGradients) {
  for (int variant = 0; variant < 4; ++variant) {
    SCOPED_TRACE(variant);
    TestCall whole(dtype(), {.queries = 40, .keys = 400, .head_size = 16});
    whole.key.fill([&](const Index&) { return 1 + whole.normal(); });
    whole.set_mask(ANYATTN_BOOL, {1, 1, 40, 400}, [](const Index& at) { return at[2] >= 10 || at[3] < 300; });
    whole.output_residual.clear();
    if (variant % 2 == 1) whole.lse_residual.clear();
    if (variant / 2 == 1) whole.options.flags = ANYATTN_NO_CENTRING;
    whole.forward();
    Values grad_query(whole.grad_query.values().size());
    for (const auto& [first, count] : {std::pair{0, 300}, {300, 100}}) {
      TestCall part = whole;  // shares the arrays' memory
      for (Array* array : {&part.key, &part.value, &part.grad_key, &part.grad_value, &part.mask}) {
        const int axis = array == &part.mask ? 3 : 2;
        const int64_t bytes = array == &part.mask ? 1 : dtype() == ANYATTN_FLOAT32 ? 4 : 2;
        array->raw.data = static_cast<char*>(array->raw.data) + first * array->raw.strides[axis] * bytes;
        array->raw.shape[axis] = count;
      }
      part.backward();
      const Values share = part.grad_query.values();
      for (size_t i = 0; i < share.size(); ++i) grad_query[i] += share[i];
    }
    const Results exact = exact_results(whole);
    const double limit = dtype() == ANYATTN_FLOAT32 ? 1e-5 : 0.01;
    EXPECT_LT(relative_error(grad_query, exact.grad_query), limit);
    EXPECT_LT(relative_error(whole.grad_key.values(), exact.grad_key), limit);
    EXPECT_LT(relative_error(whole.grad_value.values(), exact.grad_value), limit);
  }
}

TEST_P(Cpu, CentredKeysAreExactWithVeryNegativeScoresInAWindow) {
  for (const unsigned seed : {2, 6}) {
    SCOPED_TRACE(seed);
    TestCall call(dtype(), {.queries = 192, .keys = 192, .head_size = 64}, Layout::contiguous, seed);
    call.query.fill([&](const Index& at) { return at[3] == 0 ? 1 : 0.1 * call.normal(); });
    call.key.fill([&](const Index& at) { return (at[3] == 0 ? -960 : 0) + 0.1 * call.normal(); });
    call.set_window(7, 0);
    call.options.flags |= ANYATTN_CENTRE_KEYS;
    expect_exact(call);
  }
}

TEST_P(Cpu, RandomCallsWithCentredKeys) {
  for (unsigned seed = 400; seed < 406; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed, 1 + seed % 2);
    call.options.flags |= ANYATTN_CENTRE_KEYS;
    call.key.fill([&](const Index& at) { return call.normal() + double(1 + at[0] - 2 * at[1]); });
    if (call.pick(4) == 0) call.set_dropout(0.3);
    if (seed % 2 == 0) {
      pack_randomly(call);
    } else {
      add_random_mask(call, ANYATTN_BOOL);
    }
    expect_exact(call);
  }
}

}  // namespace
}  // namespace anyattn::test
