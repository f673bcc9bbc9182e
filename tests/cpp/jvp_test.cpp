// What anyattn_jvp checks before it needs a GPU.
#include <gtest/gtest.h>

#include "anyattn/anyattn.hpp"
#include "call.hpp"

namespace anyattn::test {
namespace {

/// A valid call, but on the CPU.
class JvpAbi : public testing::Test {
 protected:
  JvpAbi() { tensors.tangent_key = call.grad_key.raw; }

  void expect_error(const anyattn_jvp_tensors* given, anyattn_status status, const char* text) {
    size_t bytes = 0;
    EXPECT_EQ(anyattn_jvp_workspace(&problem, given, &context, &bytes), status) << text;
    EXPECT_EQ(anyattn_jvp(&problem, given, &context), status) << text;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, text, anyattn_last_error());
  }

  TestCall call{ANYATTN_BFLOAT16, {.batch = 2, .heads = 4, .queries = 5, .keys = 6, .head_size = 8, .kv_heads = 2}};
  anyattn_problem problem = call.problem();
  api::JvpTensors tensors{call.forward_tensors(), call.grad_output.raw};
  anyattn_plan plan{.size = sizeof plan};
  anyattn_context context{.size = sizeof context, .plan = &plan};
};

TEST_F(JvpAbi, ErrorsNameTheArgumentAndItsValue) {
  const struct {
    const char* message;
    void (*spoil)(anyattn_jvp_tensors&);
  } faults[] = {
      {"tensors.size is 8", [](auto& t) { t.size = 8; }},
      {"are all missing", [](auto& t) { t.tangent_key = {}; }},
      {"tangent_query has shape (2, 2, 6, 8) but must have shape (2, 4, 5, 8)",
       [](auto& t) { t.tangent_query = t.tangent_key; }},
      {"tangent_value has shape (2, 4, 5, 8)", [](auto& t) { t.tangent_value = t.output; }},
      {"tangent_key is float32 but query is bfloat16", [](auto& t) { t.tangent_key.dtype = ANYATTN_FLOAT32; }},
      {"tangent_key is on cuda:0", [](auto& t) { t.tangent_key.device_type = ANYATTN_DEVICE_CUDA; }},
      {"tangent_key has shape (2, 2, 6, 8) but its data pointer is null", [](auto& t) { t.tangent_key.data = {}; }},
      {"output is missing", [](auto& t) { t.output = {}; }},
      {"lse is null", [](auto& t) { t.lse = nullptr; }},
      {"output_residual is null", [](auto& t) { t.output_residual = nullptr; }},
      {"not a multiple of 8", [](auto& t) { t.output_residual = static_cast<const char*>(t.output_residual) + 1; }},
      {"tangent_output is missing", [](auto& t) { t.tangent_output = {}; }},
      {"tangent_output is written to", [](auto& t) { t.tangent_output.strides[2] = 0; }},
  };
  for (const auto& fault : faults) {
    anyattn_jvp_tensors spoilt = tensors;
    fault.spoil(spoilt);
    expect_error(&spoilt, ANYATTN_INVALID_ARGUMENT, fault.message);
  }
  expect_error(nullptr, ANYATTN_INVALID_ARGUMENT, "tensors is null");
}

TEST_F(JvpAbi, SaysWhatItHasNoKernelFor) {
  expect_error(&tensors, ANYATTN_UNSUPPORTED, "\"cpu\" cannot run this call: it has no kernel for forward-mode AD");
  EXPECT_EQ(plan.backend, ANYATTN_BACKEND_SLICED);
  EXPECT_THROW(api::Context().jvp(problem, tensors), api::Error);
  problem.backend = ANYATTN_BACKEND_CPU;
  expect_error(&tensors, ANYATTN_UNSUPPORTED, "Leave backend unset");
  EXPECT_EQ(plan.backend, ANYATTN_BACKEND_CPU);
  problem.precision = ANYATTN_PRECISION_INT8;
  expect_error(&tensors, ANYATTN_UNSUPPORTED, "need ANYATTN_PRECISION_EXACT");
}

}  // namespace
}  // namespace anyattn::test
