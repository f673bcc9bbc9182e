#include "cpu_fixture.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <iterator>

namespace anyattn::test {
namespace {

constexpr Layout kLayouts[] = {Layout::contiguous, Layout::heads_inside_tokens, Layout::padded,
                               Layout::channels_outermost, Layout::reversed};

double epsilon(anyattn_dtype dtype) {
  if (dtype == ANYATTN_FLOAT32) return FLT_EPSILON;
  return dtype == ANYATTN_FLOAT16 ? 0x1p-10 : 0x1p-7;
}

void expect_close_lse(const TestCall& call, const Values& exact, const Values& plain) {
  const double allowed = 2 * errors(plain, exact).largest;
  for (size_t row = 0; row < exact.size(); ++row) {
    if (exact[row] == -HUGE_VAL) {
      ASSERT_EQ(call.lse[row], -HUGE_VAL) << "row " << row;
      ASSERT_EQ(call.lse_residual[row], 0) << "row " << row;
    } else {
      ASSERT_NEAR(call.lse[row], exact[row], allowed + 4 * FLT_EPSILON * (1 + std::abs(exact[row]))) << "row " << row;
    }
  }
}

/// Some sequences are empty, and some tokens at either end may belong to none.
std::vector<int32_t> random_starts(TestCall& call, int64_t sequences, int64_t tokens) {
  std::vector<int32_t> starts(sequences + 1);
  for (int32_t& start : starts) start = int32_t(call.pick(tokens + 1));
  if (call.pick(3) != 0) starts.front() = 0;
  if (call.pick(3) != 0) starts.back() = int32_t(tokens);
  if (sequences > 2 && call.pick(2) == 0) starts[1] = starts[2];
  std::sort(starts.begin(), starts.end());
  return starts;
}

INSTANTIATE_TEST_SUITE_P(Floats, Cpu,
                         testing::Combine(testing::Values("scalar", "avx2", "avx512", "neon"),
                                          testing::Values(ANYATTN_FLOAT32, ANYATTN_FLOAT16, ANYATTN_BFLOAT16)),
                         case_name);
// In the other dtypes these run the kernels of avx512 or neon.
INSTANTIATE_TEST_SUITE_P(Pairs, Cpu,
                         testing::Combine(testing::Values("avx512_bf16", "amx", "neon_bf16"),
                                          testing::Values(ANYATTN_BFLOAT16)),
                         case_name);

}  // namespace

std::string case_name(const testing::TestParamInfo<Cpu::ParamType>& info) {
  return std::get<0>(info.param) + std::array{"", "_float32", "_float16", "_bfloat16"}[std::get<1>(info.param)];
}

void Cpu::SetUp() {
  const std::string target = std::get<0>(GetParam());
  if ((anyattn_cpu_targets() + std::string(" ")).find(target + " ") == std::string::npos) {
    GTEST_SKIP() << "this machine cannot run " << target;
  }
}

Spread errors(const Values& values, const Values& expected) {
  Spread spread;
  for (size_t i = 0; i < values.size(); ++i) {
    const double error = values[i] == expected[i] ? 0 : std::abs(values[i] - expected[i]);
    spread.largest = std::max(spread.largest, error);
    spread.typical += error * error / double(values.size());
  }
  return {spread.largest, std::sqrt(spread.typical)};
}

double typical_size(const Values& values) { return errors(values, Values(values.size())).typical; }

void expect_close(const char* name, const Array& array, const Values& exact, const Values& plain, anyattn_dtype dtype) {
  const Spread size = errors(exact, Values(exact.size()));
  const Spread allowed = errors(plain, exact);
  const Spread error = errors(array.values(), exact);
  const double floor = epsilon(dtype) + 3 * FLT_EPSILON;
  EXPECT_LE(error.typical, 2 * allowed.typical + floor * size.typical) << name;
  EXPECT_LE(error.largest, 2 * allowed.largest + 2 * floor * size.largest) << name;
  EXPECT_TRUE(array.gaps_untouched()) << name;
}

void expect_exact(TestCall& call) {
  const Results exact = exact_results(call);
  const Results plain = plain_results(call);
  const auto inputs = [&] {
    return std::array{call.query.bytes(), call.key.bytes(), call.value.bytes(), call.grad_output.bytes()};
  };
  const auto before = inputs();
  call.forward();
  call.backward();
  expect_close("output", call.output, exact.output, plain.output, call.dtype);
  expect_close_lse(call, exact.lse, plain.lse);
  expect_close("grad_query", call.grad_query, exact.grad_query, plain.grad_query, call.dtype);
  expect_close("grad_key", call.grad_key, exact.grad_key, plain.grad_key, call.dtype);
  expect_close("grad_value", call.grad_value, exact.grad_value, plain.grad_value, call.dtype);
  if (call.grad_mask.present()) expect_close("grad_mask", call.grad_mask, exact.grad_mask, plain.grad_mask, call.dtype);
  EXPECT_TRUE(before == inputs()) << "an input was written to";
}

std::array<Values, 4> run(TestCall& call) {
  call.forward();
  call.backward();
  return {call.output.values(), call.grad_query.values(), call.grad_key.values(), call.grad_value.values()};
}

TestCall random_call(anyattn_dtype dtype, unsigned seed, int64_t most_batches) {
  std::mt19937 random(seed);
  const auto pick = [&](int64_t count) { return int64_t(random() % count); };
  const auto length = [&] { return 2 + pick(pick(3) == 0 ? 20 : 300); };
  const int64_t kv_heads = 1 + pick(2);
  const Sizes sizes{
      1 + pick(most_batches), kv_heads * (1 + pick(2)), length(), length(), 2 + pick(40), 2 + pick(40), kv_heads};
  TestCall call(dtype, sizes, kLayouts[pick(5)], seed);
  call.executor.threads = int(1 + pick(7));
  if (pick(4) == 0) call.options.flags |= ANYATTN_CAUSAL;
  if (pick(4) == 0) call.set_window(pick(120) - 1, pick(120) - 1);
  if (pick(4) == 0) call.set_scale(std::array{0.0, -0.25, 0.5}[pick(3)]);
  if (pick(4) == 0) call.options.softcap = std::array{0.5, 3.0, 1e30}[pick(3)];
  if (pick(3) == 0) std::generate_n(std::back_inserter(call.grad_lse), call.lse.size(), [&] { return call.normal(); });
  return call;
}

Index random_mask_shape(TestCall& call) {
  Index shape{call.sizes.batch, call.sizes.heads, call.sizes.queries, call.sizes.keys};
  for (int64_t& extent : shape) extent = call.pick(3) == 0 ? 1 : extent;
  return shape;
}

void add_random_mask(TestCall& call, anyattn_dtype type) {
  const int64_t pattern = call.pick(4);
  const int64_t edge = call.pick(call.sizes.keys + 1);
  const bool biased = call.pick(2) == 0;
  const auto entry = [&](const Index& at) -> double {
    const bool visible = std::array{call.pick(4) != 0, at[3] <= edge + 9 * at[1], at[3] >= edge - 9 * at[0],
                                    at[2] / 128 == at[3] / 128}[pattern];
    if (type == ANYATTN_BOOL) return visible ? double(1 + call.pick(255)) : 0;
    if (!visible) return -HUGE_VAL;
    return biased ? call.normal() : 0;
  };
  call.set_mask(type, random_mask_shape(call), entry, kLayouts[call.pick(5)]);
}

void pack_randomly(TestCall& call) {
  const int64_t sequences = call.pick(call.pick(4) == 0 ? 40 : 5);
  call.query_starts = random_starts(call, sequences, call.sizes.queries);
  call.key_starts = random_starts(call, sequences, call.sizes.keys);
}

void make_offset_inputs(TestCall& call) {
  const int64_t channels = call.sizes.head_size;
  // Gives the scores a standard deviation of 2.
  const double spread = std::sqrt(2 / std::sqrt(double(channels - 4 + 4 * 625) / double(channels)));
  const auto draw = [&](const Index& at) { return call.normal() * spread * (at[3] < 4 ? 5 : 1); };
  Values shared(channels + call.sizes.value_size);
  for (double& value : shared) value = call.normal();
  call.query.fill(draw);
  call.key.fill([&](const Index& at) { return draw(at) + 10 * shared[at[3]]; });
  call.value.fill([&](const Index& at) { return call.normal() + 3 * shared[channels + at[3]]; });
}

}  // namespace anyattn::test
