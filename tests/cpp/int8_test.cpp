// Precision int8 on the cpu back end.
#include <algorithm>
#include <cmath>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

/// Errors in percent of the root-mean-square size.
struct Limits {
  double output, grad_query, grad_key, grad_value;
  double score_spread = 1;  // the scores' standard deviation, which is the size for the lse
};

constexpr Limits kNormal{1.5, 2, 2, 2};
constexpr Limits kPeaked{3, 4, 4, 3.5, 4};

TestCall& in_8_bits(TestCall& call) {
  call.options.backend = ANYATTN_BACKEND_CPU;
  call.options.precision = ANYATTN_PRECISION_INT8;
  return call;
}

class Int8 : public Cpu {
 protected:
  void SetUp() override {
    Cpu::SetUp();
    if (IsSkipped()) return;
    TestCall call(dtype(), {});
    const anyattn_problem problem = in_8_bits(call).problem();
    anyattn_plan plan{.size = sizeof plan};
    if (anyattn_make_plan(&problem, &plan) == ANYATTN_OK) return;
    ASSERT_NE(std::string(anyattn_last_error()).find("VNNI"), std::string::npos) << anyattn_last_error();
    GTEST_SKIP() << anyattn_last_error();
  }
};

INSTANTIATE_TEST_SUITE_P(
    Bytes, Int8,
    testing::Values(Cpu::ParamType{"avx2", ANYATTN_FLOAT16}, Cpu::ParamType{"avx512", ANYATTN_FLOAT32},
                    Cpu::ParamType{"avx512_bf16", ANYATTN_BFLOAT16}, Cpu::ParamType{"amx", ANYATTN_BFLOAT16},
                    Cpu::ParamType{"neon", ANYATTN_FLOAT32}, Cpu::ParamType{"neon_bf16", ANYATTN_BFLOAT16}),
    case_name);

/// `floor` allows for results that are 0 only because terms cancel.
void expect_within(TestCall& call, const Limits& limits, double floor = 0) {
  const Results exact = exact_results(call);
  const auto before = std::array{call.query.bytes(), call.key.bytes()};
  run(in_8_bits(call));
  const auto expect = [&](const char* name, const Array& array, const Values& expected, double percent) {
    EXPECT_LE(errors(array.values(), expected).typical, percent / 100 * typical_size(expected) + floor) << name;
    EXPECT_TRUE(array.gaps_untouched()) << name;
  };
  expect("output", call.output, exact.output, limits.output);
  expect("grad_query", call.grad_query, exact.grad_query, limits.grad_query);
  expect("grad_key", call.grad_key, exact.grad_key, limits.grad_key);
  expect("grad_value", call.grad_value, exact.grad_value, limits.grad_value);
  if (call.grad_mask.present()) expect("grad_mask", call.grad_mask, exact.grad_mask, limits.grad_key);
  EXPECT_LE(errors({call.lse.begin(), call.lse.end()}, exact.lse).typical, 0.015 * limits.score_spread) << "lse";
  EXPECT_TRUE((before == std::array{call.query.bytes(), call.key.bytes()})) << "an input was written to";
}

void multiply(const Array& array, double factor) {
  array.fill([&](const Index& at) { return factor * array.get(at); });
}

/// Differs between heads and between batch entries.
void offset_keys(const TestCall& call, double size) {
  call.key.fill([&](const Index& at) {
    return call.key.get(at) + (at[3] % 32 == 1 ? size : 0) * ((at[0] + at[1]) % 2 == 0 ? 1 : -1);
  });
}

bool is_finite(const Values& values) { return std::isfinite(typical_size(values)); }

constexpr Sizes kLong{.queries = 128, .keys = 1024, .head_size = 64};

TEST_P(Int8, NormalInputs) {
  TestCall call(dtype(), kLong);
  expect_within(call, kNormal);
  const Values output = call.output.values();
  call.options.precision = ANYATTN_PRECISION_EXACT;
  call.forward();
  EXPECT_GT(errors(output, call.output.values()).typical, 0.005 * typical_size(output))
      << "the scores were not in 8 bits";
  if (dtype() == ANYATTN_FLOAT16) return;  // which cannot hold these gradients
  call.grad_output.fill([&](const Index& at) { return call.normal() * std::pow(10, -7 + double(at[2] % 9) / 4); });
  expect_within(call, kNormal);
}

TEST_P(Int8, OffsetInputs) {
  for (const int size : {64, 72}) {
    SCOPED_TRACE(size);
    TestCall call(dtype(), {.queries = kLong.queries, .keys = kLong.keys, .head_size = size});
    make_offset_inputs(call);
    expect_within(call, {0.5, 4.5, 2.5, 2, 2});
  }
}

TEST_P(Int8, PeakedScores) {
  TestCall call(dtype(), kLong);
  multiply(call.query, 4);
  expect_within(call, kPeaked);
  multiply(call.query, 2);
  expect_within(call, {4, 8, 8, 4, 8});
}

TEST_P(Int8, AKeyThatTakesMostOfTheWeight) {
  TestCall call(dtype(), kLong);
  call.query.fill([&](const Index& at) { return at[3] == 0 ? 4 : call.normal(); });
  call.key.fill([&](const Index& at) { return at[2] > 0 ? call.normal() : at[3] == 0 ? 15.7 : 0; });
  call.value.fill([&](const Index& at) { return call.normal() * (at[2] == 0 ? 0.1 : 1); });
  expect_within(call, {1.5, 4, 3.5, 1.5, 2});
}

TEST_P(Int8, ErrorsAverageOut) {
  constexpr int kDraws = 32;
  TestCall call(dtype(), {.queries = 32, .keys = 160, .head_size = 64});
  multiply(call.query, 4);
  const std::array inputs{call.query, call.key, call.value, call.grad_output};
  const std::array originals{call.query.values(), call.key.values(), call.value.values(), call.grad_output.values()};
  std::array<Values, 4> means;
  std::array<double, 4> squares{};
  std::array<double, 4> sizes{};
  for (int draw = 0; draw < kDraws; ++draw) {
    for (size_t i = 0; i < 4; ++i) {
      inputs[i].fill([&](const Index& at) { return originals[i][at[2] * 64 + at[3]] * (1 + 0.02 * call.normal()); });
    }
    const Results exact = exact_results(call);
    const std::array expected{exact.output, exact.grad_query, exact.grad_key, exact.grad_value};
    const auto results = run(in_8_bits(call));
    for (size_t i = 0; i < 4; ++i) {
      means[i].resize(results[i].size());
      for (size_t j = 0; j < means[i].size(); ++j) means[i][j] += (results[i][j] - expected[i][j]) / kDraws;
      squares[i] += std::pow(errors(results[i], expected[i]).typical, 2) / kDraws;
      sizes[i] = typical_size(expected[i]);
    }
  }
  for (size_t i = 0; i < 4; ++i) {
    const double squared_bias = (kDraws * std::pow(typical_size(means[i]), 2) - squares[i]) / (kDraws - 1);
    EXPECT_LT(squared_bias, std::pow(0.007 * sizes[i], 2)) << i;
  }
}

TEST_P(Int8, HeadSizes) {
  for (const int size : {1, 2, 3, 7, 16, 33, 40, 72, 80, 128, 160, 255, 256}) {
    SCOPED_TRACE(size);
    TestCall call(dtype(), {.queries = 35, .keys = 133, .head_size = size, .value_size = size == 3 ? 300 : size},
                  Layout::padded);
    expect_within(call, kNormal);
    // Unrotated, a large channel of the queries would leave the others a few levels.
    if (size != 72 && size != 128) continue;
    for (const int large : {0, size - 1}) {
      call.query.fill([&](const Index& at) { return at[3] == large ? 20 : call.normal(); });
      call.key.fill([&](const Index& at) { return at[3] == large ? 0 : call.normal(); });
      expect_within(call, kPeaked);
    }
  }
}

TEST_P(Int8, RandomCalls) {
  for (unsigned seed = 300 * dtype(); seed < 300U * dtype() + 36; ++seed) {
    SCOPED_TRACE(seed);
    const bool packed = seed % 3 == 0;
    TestCall call = random_call(dtype(), seed, packed ? 1 : 2);
    call.options.softcap = 0;
    offset_keys(call, 40);
    if (call.pick(5) == 0) call.set_dropout(0.3);
    if (packed) {
      pack_randomly(call);
    } else if (call.pick(3) != 0) {
      const anyattn_dtype type = std::array{ANYATTN_BOOL, ANYATTN_FLOAT32, dtype()}[call.pick(3)];
      add_random_mask(call, type);
      if (type != ANYATTN_BOOL) call.want_mask_gradient(std::to_array(call.mask.raw.shape));
    }
    expect_within(call, kPeaked, 1e-5);
  }
}

TEST_P(Int8, EverySplitOfTheWorkIsRightAndRepeatable) {
  for (const Sizes& sizes : {Sizes{1, 6, 200, 200, 8}, Sizes{1, 1, 1500, 77, 8}, Sizes{1, 1, 5, 2500, 8}}) {
    TestCall call(dtype(), sizes);
    offset_keys(call, 40);
    call.grad_lse.assign(call.lse.size(), 0.01F);
    call.options.flags |= ANYATTN_DETERMINISTIC;
    call.executor.threads = 5;
    expect_within(call, kNormal);
    EXPECT_TRUE(run(call) == run(call));
  }
}

TEST_P(Int8, EmptyAxes) {
  for (const Sizes& sizes : {Sizes{0, 2, 5, 6, 8}, Sizes{2, 0, 5, 6, 8, 8, 2}, Sizes{1, 1, 0, 300, 8},
                             Sizes{1, 1, 300, 0, 8}, Sizes{1, 2, 5, 6, 8, 0}}) {
    TestCall call(dtype(), sizes);
    expect_within(call, kNormal);
  }
}

TEST_P(Int8, HiddenKeysChangeNothing) {
  const auto hidden = [](int64_t batch, int64_t key) { return batch == 0 ? key >= 5 && key <= 15 : key <= 2; };
  for (const int64_t mask_rows : {1, 80}) {
    for (const double entry : {0.0, -HUGE_VAL, -10000.0}) {
      SCOPED_TRACE(entry);
      TestCall call(dtype(), {2, 4, 80, 80, 16}, Layout::heads_inside_tokens);
      call.set_mask(entry == 0 ? ANYATTN_BOOL : dtype(), {2, 1, mask_rows, 80},
                    [&](const Index& at) { return hidden(at[0], at[3]) ? entry : double(entry == 0); });
      expect_within(call, kNormal);
      const auto clean = run(call);
      for (const Array* array : {&call.grad_key, &call.grad_value}) EXPECT_EQ(array->get({0, 1, 9, 3}), 0);
      call.value.fill([&](const Index& at) { return hidden(at[0], at[2]) ? 100 : call.value.get(at); });
      for (const float spoiler : {100.0F, NAN, INFINITY}) {
        if (entry == -10000 && !std::isfinite(spoiler)) continue;  // which a finite entry does not hide
        call.key.fill([&](const Index& at) { return hidden(at[0], at[2]) ? spoiler : call.key.get(at); });
        EXPECT_TRUE(run(call) == clean) << spoiler;
      }
    }
  }
}

TEST_P(Int8, KeysBeyondTheBandChangeNothing) {
  TestCall call(dtype(), {.queries = 50, .keys = 200, .head_size = 16});
  call.options.flags |= ANYATTN_CAUSAL;
  const auto clean = run(in_8_bits(call));
  call.key.fill([&](const Index& at) { return at[2] >= 50 ? 1000 : call.key.get(at); });
  EXPECT_TRUE(run(call) == clean);
}

TEST_P(Int8, EachPackedSequenceHasItsOwnCentre) {
  TestCall call(dtype(), {.heads = 2, .queries = 300, .keys = 300, .head_size = 32});
  call.query_starts = call.key_starts = {0, 200, 250, 300};
  call.key.fill([&](const Index& at) { return call.normal() + (at[2] / 50 == 4 ? 30 : -30); });
  call.executor.threads = 2;
  expect_within(call, kNormal);
}

TEST_P(Int8, ANanThatIsSeenShows) {
  for (const int size : {8, 40}) {
    for (const float spoiler : {NAN, INFINITY}) {
      TestCall call(dtype(), {.queries = 120, .keys = 120, .head_size = size});
      call.options.flags |= ANYATTN_CAUSAL;
      call.query.set({0, 0, 5, size - 1}, spoiler);
      call.key.set({0, 0, 100, 2}, spoiler);
      run(in_8_bits(call));
      for (int64_t row = 0; row < 120; ++row) {
        const bool spoiled = row == 5 || row >= 100;
        EXPECT_EQ(std::isnan(call.output.get({0, 0, row, 0})), spoiled) << row;
        EXPECT_EQ(std::isnan(call.lse[row]), spoiled) << row;
        EXPECT_EQ(std::isnan(call.grad_query.get({0, 0, row, 0})), spoiled) << row;
      }
    }
  }
}

TEST_P(Int8, ZerosAndConstants) {
  constexpr Sizes kSizes{.queries = 64, .keys = 256, .head_size = 128};
  TestCall call(dtype(), kSizes);
  call.value.fill([&](const Index& at) { return at[3] == 7 ? 0 : call.normal(); });
  expect_within(call, kNormal);
  for (int64_t row = 0; row < kSizes.queries; ++row) ASSERT_EQ(call.output.get({0, 0, row, 7}), 0);

  for (const Array TestCall::*input : {&TestCall::query, &TestCall::key, &TestCall::value, &TestCall::grad_output}) {
    TestCall flat(dtype(), kSizes);
    (flat.*input).fill([&](const Index& at) { return input == &TestCall::key ? std::sin(at[3]) : 0; });
    const bool even_weights = input == &TestCall::query || input == &TestCall::key;
    expect_within(flat, even_weights ? Limits{0.3, 2, 2, 0.3} : kNormal, 1e-8);
  }
}

TEST_P(Int8, ALargeSharedOffsetCostsNoAccuracy) {
  for (const Sizes& sizes : {Sizes{1, 1, 24, 2048, 128}, Sizes{5, 4, 12, 12, 128}}) {
    TestCall call(dtype(), sizes);
    offset_keys(call, 500);
    expect_within(call, kNormal);
  }
}

TEST_P(Int8, ErrorsDoNotGrowWithTheKeys) {
  TestCall call(dtype(), {.queries = 2, .keys = 200000, .head_size = 4, .value_size = 2});
  multiply(call.query, 0.1);
  call.value.fill([&](const Index& at) { return at[3] == 0 ? 3 : 1 + 0.1 * call.normal(); });
  call.query.fill([&](const Index& at) { return at[3] == 0 ? 1 : call.query.get(at); });
  in_8_bits(call);
  for (const double first_key : {0, 16}) {
    call.key.set({0, 0, 0, 0}, first_key);
    for (const Values& values : run(call)) EXPECT_TRUE(is_finite(values));
    EXPECT_LT(errors(call.output.values(), exact_results(call).output).largest, 0.005);
    EXPECT_NEAR(call.output.get({0, 0, 1, 0}), 3, 1e-4);
  }
}

TEST_P(Int8, EvenWeightsOverManyKeysKeepTheQueriesGradient) {
  // The output's rounding meets the distance of the keys' centre from their mean.
  TestCall call(dtype(), {.queries = 4, .keys = 30000, .head_size = 16, .value_size = 8});
  multiply(call.query, 0.01);
  call.value.fill([&](const Index&) { return 1 + 0.1 * call.normal(); });
  multiply(call.grad_output, 100);  // keeps the gradients within fp16's range
  expect_within(call, kNormal);
}

TEST_P(Int8, HugeValues) {
  const double size = dtype() == ANYATTN_FLOAT16 ? 6e4 : 1e5;
  TestCall call(dtype(), {.queries = 64, .keys = 300, .head_size = 128});
  multiply(call.grad_output, 0.01);
  call.value.fill([&](const Index&) { return size * (1 + 0.01 * call.normal()); });
  for (const Values& values : run(in_8_bits(call))) EXPECT_TRUE(is_finite(values));
  EXPECT_LT(errors(call.output.values(), exact_results(call).output).largest, 0.005 * size);
}

TEST_P(Int8, HugeScoresAndTheLowestMaskStayFinite) {
  TestCall call(dtype(), {.queries = 100, .keys = 200, .head_size = 64});
  offset_keys(call, 500);
  call.set_mask(ANYATTN_FLOAT32, {1, 1, 100, 200}, [](const Index& at) { return at[2] == 7 ? -0x1.fffffep127 : 0; });
  run(in_8_bits(call));
  const Results plain = plain_results(call);  // whose float32 scores the mask absorbs too
  EXPECT_LT(errors(call.grad_value.values(), plain.grad_value).typical, 0.02 * typical_size(plain.grad_value));
  if (dtype() == ANYATTN_FLOAT16) return;  // which cannot hold these gradients
  for (const double scale : {1e6, 1e12, 1e24}) {
    call.set_scale(scale / 3);
    for (const Values& values : run(call)) EXPECT_TRUE(is_finite(values)) << scale;
  }
}

TEST_P(Int8, ThePlanStaysExactWhere8BitsWouldNotPay) {
  const auto planned = [&](int64_t queries, int64_t keys, int64_t head_size, const auto& adjust) {
    TestCall call(dtype(), {.head_size = head_size});
    call.query.raw.shape[2] = queries;  // planning reads no data
    call.key.raw.shape[2] = call.value.raw.shape[2] = keys;
    call.options.precision = ANYATTN_PRECISION_INT8;
    adjust(call);
    const anyattn_problem problem = call.problem();
    anyattn_plan plan{.size = sizeof plan};
    EXPECT_EQ(anyattn_make_plan(&problem, &plan), ANYATTN_OK);
    EXPECT_EQ(plan.backend, ANYATTN_BACKEND_CPU);
    return plan.precision == ANYATTN_PRECISION_INT8;
  };
  const auto plain = [](TestCall&) {};
  EXPECT_EQ(planned(4096, 4096, 128, plain), std::get<0>(GetParam()) != "amx");
  EXPECT_FALSE(planned(4096, 77, 128, plain));
  EXPECT_FALSE(planned(1, 4096, 128, plain));
  EXPECT_FALSE(planned(4096, 4096, 4, plain));
  EXPECT_FALSE(planned(4096, 4096, 257, plain));
  EXPECT_FALSE(planned(4096, 4096, 128, [](TestCall& call) { call.set_window(8, 8); }));
  EXPECT_FALSE(planned(4096, 4096, 128, [](TestCall& call) { call.options.softcap = 30; }));
  const Variable scalar("ANYATTN_CPU_TARGET", "scalar");
  EXPECT_FALSE(planned(4096, 4096, 128, plain));
}

}  // namespace
}  // namespace anyattn::test
