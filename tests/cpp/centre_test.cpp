// ANYATTN_CENTRE_KEYS in exact mode on the cpu back end.
#include <cmath>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

TEST_P(Cpu, CentredKeysKeepAnOffsetOutOfTheQueriesGradient) {
  TestCall call(dtype(), {.queries = 64, .keys = 1024, .head_size = 64});
  make_offset_inputs(call);
  const auto uncentred = run(call);
  call.options.flags |= ANYATTN_CENTRE_KEYS;
  const auto centred = run(call);
  const Values exact = exact_results(call).grad_query;
  EXPECT_LT(errors(centred[1], exact).typical, 0.05 * typical_size(exact));
  EXPECT_LT(errors(centred[1], exact).typical, errors(uncentred[1], exact).typical);
  for (const int other : {0, 2, 3}) EXPECT_TRUE(centred[other] == uncentred[other]) << other;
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
    call.options.softcap = 0;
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
