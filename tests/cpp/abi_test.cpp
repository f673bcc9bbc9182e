// Validation, size tags and planning, through the C ABI and its C++ wrapper.
#include <gtest/gtest.h>

#include <cmath>
#include <span>
#include <string>

#include "anyattn/anyattn.hpp"
#include "core/process.hpp"
#include "cpu_fixture.hpp"

extern "C" anyattn_status mean_from_c(float first, float second, float* mean);

namespace anyattn::test {
namespace {

void expect_error(anyattn_status status, anyattn_status expected, const std::string& text) {
  EXPECT_EQ(status, expected) << text;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, text, anyattn_last_error());
}

struct Fault {
  const char* message;
  void (*spoil)(anyattn_problem&);
};

/// A valid call, for each test to spoil.
class Abi : public testing::Test {
 protected:
  anyattn_status run_forward() { return anyattn_forward(&problem, &forward, &context); }
  anyattn_status run_backward() { return anyattn_backward(&problem, &backward, &context); }

  void expect_each_refused(std::span<const Fault> faults) {
    ASSERT_EQ(run_forward(), ANYATTN_OK) << anyattn_last_error();
    for (const Fault& fault : faults) {
      problem = call.problem();
      fault.spoil(problem);
      expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, fault.message);
      expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, fault.message);
    }
  }

  TestCall call{ANYATTN_FLOAT32, {.batch = 2, .heads = 4, .queries = 5, .keys = 6, .head_size = 8}};
  anyattn_problem problem = call.problem();
  anyattn_forward_tensors forward = call.forward_tensors();
  anyattn_backward_tensors backward = call.backward_tensors();
  std::vector<std::byte> workspace = std::vector<std::byte>(1 << 20);
  anyattn_context context{sizeof context, workspace.data(), workspace.size(), nullptr, {.threads = 1}};
  anyattn_plan plan{.size = sizeof plan};
};

TEST_F(Abi, WorksFromC) {
  float mean = NAN;
  ASSERT_EQ(mean_from_c(3, 5, &mean), ANYATTN_OK) << anyattn_last_error();
  EXPECT_EQ(mean, 4);
}

TEST_F(Abi, ErrorsNameTheArgumentAndItsValue) {
  const Fault faults[] = {
      {"query is missing", [](auto& p) { p.query.dtype = ANYATTN_ABSENT; }},
      {"key has the unknown dtype 99", [](auto& p) { p.key.dtype = 99; }},
      {"value is float16 but query is float32", [](auto& p) { p.value.dtype = ANYATTN_FLOAT16; }},
      {"key is on cuda:0 but query is on cpu", [](auto& p) { p.key.device_type = ANYATTN_DEVICE_CUDA; }},
      {"same head size, but have 8 and 9", [](auto& p) { p.key.shape[3] = 9; }},
      {"same number of tokens, but have 6 and 7", [](auto& p) { p.value.shape[2] = 7; }},
      {"multiple of key's 3", [](auto& p) { p.key.shape[1] = p.value.shape[1] = 3; }},
      {"below 2^31", [](auto& p) { p.query.shape[2] = int64_t{1} << 31; }},
      {"query has shape (2, 4, -1, 8)", [](auto& p) { p.query.shape[2] = -1; }},
      {"attn_mask has shape (2, 4, 5, 8)", [](auto& p) { p.mask = p.query; }},
      {"dropout_p is 1.5", [](auto& p) { p.dropout = 1.5; }},
      {"softcap is -1", [](auto& p) { p.softcap = -1; }},
      {"scale is inf", [](auto& p) { p.flags = ANYATTN_HAS_SCALE, p.scale = INFINITY; }},
      {"window is (-2, 0)", [](auto& p) { p.flags = ANYATTN_HAS_WINDOW, p.window_left = -2; }},
      {"unknown bits", [](auto& p) { p.flags = 1U << 30; }},
      {"flags has both", [](auto& p) { p.flags = ANYATTN_CENTRE_KEYS | ANYATTN_NO_CENTRING; }},
      {"backend 77", [](auto& p) { p.backend = 77; }},
      {"dropout_p is 0.5 but dropout_seed is null", [](auto& p) { p.dropout = 0.5; }},
      {"needs an additive attn_mask", [](auto& p) { p.flags = ANYATTN_MASK_GRADIENT; }},
      {"batch size of 1, not 2", [](auto& p) { p.flags = ANYATTN_PACKED; }},
      {"data pointer is null", [](auto& p) { p.value.data = nullptr; }},
      {"not a multiple of the size", [](auto& p) { p.key.data = static_cast<char*>(p.key.data) + 1; }},
  };
  expect_each_refused(faults);
}

TEST_F(Abi, PackedSequencesAreChecked) {
  static constexpr int32_t kFalling[] = {0, 4, 2}, kNegative[] = {-3, 2, 5}, kTooFar[] = {0, 2, 6};
  const Fault faults[] = {
      {"sequences is -1", [](auto& p) { p.sequences = -1; }},
      {"sequences is 2147483647", [](auto& p) { p.sequences = INT32_MAX; }},
      {"take no attn_mask", [](auto& p) { p.mask = p.query; }},
      {"one is null", [](auto& p) { p.query_starts = nullptr; }},
      {"one is null", [](auto& p) { p.key_starts = nullptr; }},
      {"cu_seqlens_q (query_starts) has 2 at entry 2, after 4", [](auto& p) { p.query_starts = kFalling; }},
      {"cu_seqlens_k (key_starts) has -3 at entry 0", [](auto& p) { p.key_starts = kNegative; }},
      {"has 6 at entry 2; offsets must lie between 0 and the 5 tokens", [](auto& p) { p.query_starts = kTooFar; }},
  };
  call = TestCall(ANYATTN_FLOAT32, {.queries = 5, .keys = 8, .head_size = 8});
  call.query_starts = call.key_starts = {0, 2, 5};
  problem = call.problem();
  forward = call.forward_tensors();
  backward = call.backward_tensors();
  expect_each_refused(faults);
}

TEST_F(Abi, TheMasksGradientIsChecked) {
  call.set_mask(ANYATTN_FLOAT32, {2, 1, 5, 6}, [](const Index&) { return 0; });
  call.want_mask_gradient({2, 1, 5, 6});
  problem = call.problem();
  const auto expect_refused = [&](const anyattn_tensor& gradient, const char* message) {
    backward.grad_mask = gradient;
    expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, message);
  };
  expect_refused({}, "grad_mask is missing");
  expect_refused(Array(ANYATTN_FLOAT16, {2, 1, 5, 6}).raw, "grad_mask is float16 but must be float32");
  expect_refused(Array(ANYATTN_FLOAT32, {2, 3, 5, 6}).raw, "grad_mask has shape (2, 3, 5, 6)");
  expect_refused(Array(ANYATTN_FLOAT32, {2, 1, 5, 6}, Layout::padded).raw, "must be contiguous");
  anyattn_tensor spoiled = call.grad_mask.raw;
  spoiled.data = nullptr;
  expect_refused(spoiled, "data pointer is null");
  spoiled.device_type = ANYATTN_DEVICE_CUDA;
  expect_refused(spoiled, "grad_mask is on cuda:0");
  problem.mask.dtype = ANYATTN_BOOL;
  expect_refused(call.grad_mask.raw, "this one is bool");
  problem.flags = 0;
  expect_refused(call.grad_mask.raw, "lacks ANYATTN_MASK_GRADIENT");
}

TEST_F(Abi, OutputsAreChecked) {
  forward.output.shape[2] = 6;
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "must have shape (2, 4, 5, 8)");
  backward.grad_key.strides[1] = 0;
  expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, "grad_key is written to");
  backward.lse = nullptr;
  expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, "lse is null");
}

TEST_F(Abi, NullPointersAreErrors) {
  expect_error(anyattn_forward(nullptr, &forward, &context), ANYATTN_INVALID_ARGUMENT, "problem is null");
  expect_error(anyattn_forward(&problem, nullptr, &context), ANYATTN_INVALID_ARGUMENT, "tensors is null");
  expect_error(anyattn_backward(&problem, &backward, nullptr), ANYATTN_INVALID_ARGUMENT, "context is null");
  expect_error(anyattn_forward_workspace(&problem, &forward, &context, nullptr), ANYATTN_INVALID_ARGUMENT,
               "bytes is null");
}

TEST_F(Abi, AMissingSizeTagIsAnError) {
  context.size = 0;
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "context.size is 0");
  problem.size = 8;
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "problem.size is 8");
}

TEST_F(Abi, ANewerStructPassesWhileItsNewFieldsAreZero) {
  struct {
    anyattn_problem known;
    int64_t added;
  } newer{problem, 0};
  newer.known.size = sizeof newer;
  EXPECT_EQ(anyattn_make_plan(&newer.known, &plan), ANYATTN_OK);
  newer.added = 1;
  expect_error(anyattn_make_plan(&newer.known, &plan), ANYATTN_UNSUPPORTED, "upgrade the library");
}

TEST_F(Abi, ATooSmallWorkspaceIsRefusedBeforeAnythingIsWritten) {
  size_t needed = 0;
  ASSERT_EQ(anyattn_forward_workspace(&problem, &forward, &context, &needed), ANYATTN_OK);
  context.workspace_bytes = needed - 1;
  const auto before = call.output.bytes();
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "needs " + std::to_string(needed));
  EXPECT_TRUE(call.output.bytes() == before);
  context.workspace_bytes = workspace.size();
  context.workspace = nullptr;
  expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, "the workspace has 0 bytes");
}

TEST_F(Abi, OneCallPlansAllocatesAndRuns) {
  std::vector<std::vector<std::byte>> allocations;
  context.allocator = &allocations;
  context.allocate = [](void* list, size_t bytes) -> void* {
    return static_cast<decltype(allocations)*>(list)->emplace_back(bytes).data();
  };
  context.plan = &plan;
  ASSERT_EQ(run_forward(), ANYATTN_OK);
  EXPECT_EQ(plan.backend, ANYATTN_BACKEND_CPU);
  EXPECT_TRUE(allocations.empty());
  context.workspace_bytes = 1;
  backward.lse_residual = nullptr;  // so that two passes run
  ASSERT_EQ(run_backward(), ANYATTN_OK);
  EXPECT_EQ(allocations.size(), 1);
  expect_close("grad_key", call.grad_key, exact_results(call).grad_key, plain_results(call).grad_key, call.dtype);

  context.allocate = [](void*, size_t) -> void* { return nullptr; };
  expect_error(run_forward(), ANYATTN_RUNTIME_ERROR, "allocate returned null");
  problem.backend = ANYATTN_BACKEND_SLICED;
  EXPECT_EQ(run_forward(), ANYATTN_UNSUPPORTED);
  EXPECT_EQ(plan.backend, ANYATTN_BACKEND_SLICED);
}

TEST_F(Abi, WhatTheCpuRefusesIsLeftToSliced) {
  const Fault refusals[] = {
      {"float64", [](auto& p) { p.query.dtype = p.key.dtype = p.value.dtype = ANYATTN_FLOAT64; }},
      {"this call has 513", [](auto& p) { p.value.shape[3] = 513; }},
  };
  ASSERT_EQ(anyattn_make_plan(&problem, &plan), ANYATTN_OK);
  EXPECT_EQ(plan.backend, ANYATTN_BACKEND_CPU);
  for (const Fault& refusal : refusals) {
    problem = call.problem();
    refusal.spoil(problem);
    const char* reasons = nullptr;
    ASSERT_EQ(anyattn_explain(&problem, 0, &plan, &reasons), ANYATTN_OK);
    EXPECT_EQ(plan.backend, ANYATTN_BACKEND_SLICED);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, refusal.message, reasons);
    problem.backend = ANYATTN_BACKEND_CPU;
    expect_error(anyattn_make_plan(&problem, &plan), ANYATTN_UNSUPPORTED, refusal.message);
  }
}

TEST_F(Abi, TheInstructionSetCanBeForced) {
  const char* reasons = nullptr;
  const Variable scalar("ANYATTN_CPU_TARGET", "scalar");
  ASSERT_EQ(anyattn_explain(&problem, 0, &plan, &reasons), ANYATTN_OK);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "scalar", reasons);
  const Variable unknown("ANYATTN_CPU_TARGET", "sse9");
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "ANYATTN_CPU_TARGET is \"sse9\"");
  expect_error(run_backward(), ANYATTN_INVALID_ARGUMENT, anyattn_cpu_targets());
}

// Other tests skip what was not detected, so `make test-arm` says what each emulated processor has.
TEST_F(Abi, TheExpectedInstructionSetsAreDetected) {
  const std::string_view expected = environment("ANYATTN_TEST_TARGETS");
  if (expected.empty()) GTEST_SKIP() << "ANYATTN_TEST_TARGETS is unset";
  problem.backend = ANYATTN_BACKEND_CPU;
  problem.precision = ANYATTN_PRECISION_INT8;
  const char* bytes = anyattn_make_plan(&problem, &plan) == ANYATTN_OK ? " int8" : "";
  EXPECT_EQ(anyattn_cpu_targets() + std::string(bytes), expected);
}

TEST_F(Abi, NegativeThreadsAreAnError) {
  context.executor.threads = -1;
  expect_error(run_forward(), ANYATTN_INVALID_ARGUMENT, "executor.threads is -1");
}

Tensor view(const Array& array) {
  const auto& [batch, heads, tokens, channels] = array.raw.shape;
  return {array.raw.data, anyattn_dtype(array.raw.dtype), {batch, heads, tokens, channels}};
}

TEST(Wrapper, IsExactWithEachSetterAsItsWorkspaceGrowsAndShrinks) {
  Context context({.threads = 2});
  for (const int64_t tokens : {20, 300, 40}) {
    TestCall call(ANYATTN_FLOAT32, {1, 2, tokens, tokens + 1, 8, 12});
    call.set_scale(0.5);
    call.set_window(7, 3);
    call.set_dropout(0.25);
    call.query_starts = {0, 9, int32_t(tokens)};
    call.key_starts = {0, 12, int32_t(tokens + 1)};
    Problem problem(view(call.query), view(call.key), view(call.value));
    problem.set_scale(0.5);
    problem.set_window(7, 3);
    problem.set_dropout(0.25, &call.dropout_seed);
    problem.set_sequences(2, call.query_starts.data(), call.key_starts.data());
    const ForwardTensors forward(view(call.output), call.lse.data(), call.lse_residual.data());
    context.forward(problem, forward);
    Context moved = std::move(context);
    moved.backward(problem, BackwardTensors(forward, view(call.grad_output), view(call.grad_query), view(call.grad_key),
                                            view(call.grad_value)));
    context = std::move(moved);

    const Results exact = exact_results(call);
    const Results plain = plain_results(call);
    expect_close("output", call.output, exact.output, plain.output, call.dtype);
    expect_close("grad_query", call.grad_query, exact.grad_query, plain.grad_query, call.dtype);
    expect_close("grad_key", call.grad_key, exact.grad_key, plain.grad_key, call.dtype);
    expect_close("grad_value", call.grad_value, exact.grad_value, plain.grad_value, call.dtype);
  }
}

TEST(Wrapper, GivesAccurateGradientsWithAndWithoutResiduals) {
  for (const bool kept : {false, true}) {
    TestCall call(ANYATTN_BFLOAT16, {1, 1, 30, 300, 36});
    make_offset_inputs(call);
    call.set_mask(ANYATTN_FLOAT32, {1, 1, 30, 1}, [](const Index& at) { return at[2] == 3 ? -1e30 : 0; });
    ASSERT_EQ(output_residual_bytes(call.output.raw), call.output_residual.size());
    const ForwardTensors forward =
        kept ? ForwardTensors(call.output.raw, call.lse.data(), call.lse_residual.data(), call.output_residual.data())
             : ForwardTensors(call.output.raw, call.lse.data());
    Context context;
    context.forward(call.problem(), forward);
    context.backward(call.problem(), BackwardTensors(forward, call.grad_output.raw, call.grad_query.raw,
                                                     call.grad_key.raw, call.grad_value.raw));
    const Values exact = exact_results(call).grad_query;
    EXPECT_LT(errors(call.grad_query.values(), exact).typical, 0.01 * typical_size(exact)) << kept;
  }
}

TEST(Wrapper, ThrowsTheStatusAndTheMessage) {
  const TestCall call(ANYATTN_BFLOAT16, {1, 1, 256, 256, 64});
  const Tensor input = view(call.query);
  const auto expect_thrown = [&](Context context, const Problem& problem, anyattn_status status, const char* text) {
    try {
      context.forward(problem, ForwardTensors(call.output.raw));
      ADD_FAILURE() << text;
    } catch (const Error& error) {
      EXPECT_EQ(error.status(), status) << text;
      EXPECT_PRED_FORMAT2(testing::IsSubstring, text, error.what());
    }
  };
  const Tensor remote = input.on_cuda(1);
  expect_thrown(Context(), {input, remote, input}, ANYATTN_INVALID_ARGUMENT, "key is on cuda:1");
  expect_thrown(Context(), {remote, remote, remote}, ANYATTN_INVALID_ARGUMENT, "a stream and an allocator");
  expect_thrown(Context(nullptr, [](size_t) { return nullptr; }), {input, input, input}, ANYATTN_INVALID_ARGUMENT,
                "not on CUDA");
  Problem sliced(input, input, input);
  sliced.backend = ANYATTN_BACKEND_SLICED;
  expect_thrown(Context(), sliced, ANYATTN_UNSUPPORTED, "no fused kernel");
  EXPECT_EQ(explain(Problem(remote, remote, remote), 86).backend, ANYATTN_BACKEND_MMA);
}

}  // namespace
}  // namespace anyattn::test
