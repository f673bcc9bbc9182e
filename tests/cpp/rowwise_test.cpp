// The row-wise operators' validation and plans. Their kernels are tested from Python.
#include <gtest/gtest.h>

#include <vector>

#include "core/error.hpp"
#include "cuda/rowwise/plan.hpp"

namespace anyattn::test {
namespace {

anyattn_tensor tensor(int64_t batch, int64_t heads, int64_t tokens, int64_t channels) {
  alignas(16) static char memory[16];  // nothing reads it
  return {memory,
          ANYATTN_BFLOAT16,
          ANYATTN_DEVICE_CPU,
          0,
          {batch, heads, tokens, channels},
          {heads * tokens * channels, channels, heads * channels, 1}};
}

anyattn_rowwise rope(int64_t heads = 4, int64_t channels = 64) {
  const anyattn_tensor x = tensor(2, heads, 9, channels), table = tensor(1, 1, 9, channels / 2);
  return {.size = sizeof(anyattn_rowwise),
          .operation = ANYATTN_NORM_ROPE,
          .norm = ANYATTN_RMS_NORM,
          .x = {x, x},
          .weight = {tensor(1, 1, 1, channels)},
          .cos = {table},
          .sin = {table},
          .output = {x, x}};
}

anyattn_rowwise modulation(int64_t tokens = 9, int64_t channels = 64) {
  const anyattn_tensor x = tensor(2, 1, tokens, channels), shared = tensor(2, 1, 1, channels);
  return {.size = sizeof(anyattn_rowwise),
          .operation = ANYATTN_MODULATE,
          .norm = ANYATTN_LAYER_NORM,
          .x = {x, x},
          .y = {x, x},
          .gate = {shared, shared},
          .scale = {shared, shared},
          .sum = {x, x},
          .output = {x, x}};
}

void expect_error(const anyattn_rowwise& call, anyattn_status expected, const char* text) {
  const anyattn_context context{.size = sizeof(anyattn_context)};
  EXPECT_EQ(anyattn_rowwise_run(&call, &context), expected) << text;
  EXPECT_PRED_FORMAT2(testing::IsSubstring, text, anyattn_last_error());
}

TEST(Rowwise, OneStructServesBothPassesAndNeedsAGpu) {
  for (anyattn_rowwise call : {rope(), modulation()}) {
    for (call.backward = 0; call.backward < 2; ++call.backward)
      expect_error(call, ANYATTN_UNSUPPORTED, "a CUDA device");
  }
}

TEST(Rowwise, EachMistakeIsNamed) {
  struct Fault {
    anyattn_rowwise call;
    const char* message;
    void (*spoil)(anyattn_rowwise&);
  };
  const std::vector<Fault> faults{
      {rope(), "call.size", [](auto& call) { call.size = 8; }},
      {rope(), "operation 0", [](auto& call) { call.operation = 0; }},
      {rope(), "no norm 1", [](auto& call) { call.norm = ANYATTN_LAYER_NORM; }},
      {rope(), "eps is -1", [](auto& call) { call.eps = -1; }},
      {rope(), "no gate", [](auto& call) { call.gate = call.x; }},
      {rope(), "come together", [](auto& call) { call.sin = {}; }},
      {rope(), "33 pairs", [](auto& call) { call.cos.value.shape[3] = call.sin.value.shape[3] = 33; }},
      {rope(), "cos has shape", [](auto& call) { call.cos.value.shape[2] = 8; }},
      {rope(), "weight has shape", [](auto& call) { call.weight.value.shape[0] = 2; }},
      {rope(), "output is missing", [](auto& call) { call.output = {}; }},
      {rope(), "x's dtype", [](auto& call) { call.output.value.dtype = ANYATTN_FLOAT32; }},
      {rope(), "data pointer is null", [](auto& call) { call.x.value.data = nullptr; }},
      {rope(), "stride 0", [](auto& call) { call.output.value.strides[2] = 0; }},
      {modulation(), "scale is on cuda:0", [](auto& call) { call.scale.value.device_type = ANYATTN_DEVICE_CUDA; }},
      {modulation(), "y has shape", [](auto& call) { call.y.value.shape[2] = 1; }},
      {modulation(), "y and sum", [](auto& call) { call.sum = {}; }},
      {modulation(), "scale needs the output", [](auto& call) { call.output = {}; }},
      {modulation(), "sum is missing", [](auto& call) { call.backward = 1, call.sum = {}; }},
      {modulation(), "gate's gradient needs y", [](auto& call) { call.backward = 1, call.y.value = {}; }},
      {modulation(), "the shape of gate", [](auto& call) { call.backward = 1, call.gate.gradient.shape[0] = 1; }},
  };
  for (Fault fault : faults) {
    fault.spoil(fault.call);
    expect_error(fault.call, ANYATTN_INVALID_ARGUMENT, fault.message);
  }
}

cuda::RowPlan plan(anyattn_rowwise call, bool backward) {
  call.backward = backward ? 1 : 0;
  return cuda::plan_rows(rowwise::validate(call, false), {90, 132, 0});
}

void expect_to_cover(const anyattn_rowwise& call) {
  for (const bool backward : {false, true}) {
    const cuda::RowPlan found = plan(call, backward);
    EXPECT_EQ(found.blocks_per_sample, ceil_div(call.x.value.shape[2], found.tokens_per_block));
    EXPECT_EQ(found.geometry.blocks, 2 * found.blocks_per_sample);
    EXPECT_TRUE(found.geometry.threads % 32 == 0 && found.geometry.threads <= 1024) << found.geometry.threads;
  }
}

TEST(Rowwise, WholeWarpsCoverEveryTokenUpToTheWidestRow) {
  for (const int64_t channels : {2, 38, 256, 264, 4104, 8192}) {
    for (const int64_t heads : {1, 3}) expect_to_cover(rope(heads, channels));
    for (const int64_t tokens : {1, 77, 32760}) expect_to_cover(modulation(tokens, 2 * channels));
  }
  expect_to_cover(rope(4096, 8));
  EXPECT_THROW(plan(modulation(9, 16385), false), Unsupported);
  EXPECT_THROW(plan(rope(1, 8200), false), Unsupported);
}

}  // namespace
}  // namespace anyattn::test
