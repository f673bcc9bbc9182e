// Describes operands to the kernels.
#pragma once

#include "cuda/kernels/rowwise/params.hpp"
#include "cuda/runtime/config.hpp"
#include "rowwise/problem.hpp"

/// The two fields of ANYATTN_OPERAND_FIELDS.
#define ANYATTN_OPERAND(role) dtype_of(problem[role]), use_of(problem, role)

namespace anyattn::cuda {

ANYATTN_CONFIG(RowConfig, ANYATTN_ROW_FIELDS);
ANYATTN_CONFIG(YConfig, ANYATTN_Y_FIELDS);
ANYATTN_CONFIG(WeightConfig, ANYATTN_WEIGHT_FIELDS);
ANYATTN_CONFIG(BiasConfig, ANYATTN_BIAS_FIELDS);
ANYATTN_CONFIG(ActivationConfig, ANYATTN_ACTIVATION_FIELDS);

static_assert(kernels::kLayerNorm == ANYATTN_LAYER_NORM && kernels::kRmsNorm == ANYATTN_RMS_NORM &&
              kernels::kTokenNorm == ANYATTN_TOKEN_RMS_NORM);
static_assert(kernels::kGelu == ANYATTN_GELU && kernels::kGeluTanh == ANYATTN_GELU_TANH &&
              kernels::kSilu == ANYATTN_SILU);

/// The kernels count tokens, channels and blocks in 32 bits, and add two such counts.
constexpr int64_t kMostCount = int64_t{1} << 29;

/// Whether a sample's tokens share the operand.
inline bool is_shared(const rowwise::Problem& problem, size_t role) {
  return role >= rowwise::kGate && role <= rowwise::kShift && problem[role].either().shape[2] == 1;
}

inline bool is_summed(const rowwise::Problem& problem, size_t role) {
  return problem[role].gradient.present() && is_shared(problem, role);
}

inline DType dtype_of(const rowwise::Operand& operand) {
  return operand.present() ? operand.either().dtype : DType::float32;
}

inline int use_of(const rowwise::Problem& problem, size_t role) {
  const rowwise::Operand& operand = problem[role];
  if (!operand.present()) return 0;
  return (operand.value.present() ? kernels::kHasValue : 0) | (operand.gradient.present() ? kernels::kHasGradient : 0) |
         (is_shared(problem, role) ? 0 : kernels::kPerToken) | (operand.either().shape[1] != 1 ? kernels::kPerHead : 0);
}

inline bool has_whole_chunks(const Tensor& tensor) { return !tensor.present() || has_aligned_rows(tensor, 16); }

inline kernels::RowOperand views_of(const rowwise::Operand& operand) {
  const auto view = [](const Tensor& tensor) -> kernels::View {
    return {tensor.data, tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
  };
  return {view(operand.value), view(operand.gradient)};
}

}  // namespace anyattn::cuda
