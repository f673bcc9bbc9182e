// An attention call as the back ends see it. Only validate.hpp makes these, so their sizes always agree.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/visibility.hpp"
#include "core/tensor.hpp"

namespace anyattn {

enum class Precision { exact, int8, int8_fp8 };

struct Problem {
  Tensor query, key, value;
  Visibility visibility;

  int64_t batch = 0, heads = 0, kv_heads = 0;
  int64_t queries = 0, keys = 0;
  int64_t head_size = 0, value_size = 0;

  float scale = 1;
  float softcap = 0;  // 0: none
  double dropout = 0;
  const uint64_t* dropout_seed = nullptr;  // on the tensors' device; see dropout.hpp
  Precision precision = Precision::exact;  // the lowest allowed; once planned, the one to use
  bool needs_backward = false;
  bool mask_gradient = false;
  bool deterministic = false;
  bool centre_keys = false;         // in the backward, without a softcap; 8-bit precisions always do
  bool centre_capped_keys = false;  // the same under a softcap, where a row of dS has no known sum; may be ignored
  bool results_as_given = false;    // the backward's output and lse may be merged ones; see ANYATTN_NO_CENTRING

  DType dtype() const { return query.dtype; }
  Device device() const { return query.device; }
  /// Query heads for each key head.
  int64_t group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }
  bool has_mask(MaskKind kind) const { return visibility.mask_kind == kind; }
  int64_t rows() const { return batch * heads * queries; }
  /// The bytes of output_residual for each row.
  int64_t residual_pitch() const { return round_up(value_size, 8); }
  /// How many keys a query meets, or the reverse if those are fewer: what quantising a token is repaid by.
  int64_t tokens_met() const {
    const int64_t sequences = visibility.packing ? std::max<int64_t>(visibility.packing->count, 1) : 1;
    const int64_t tokens = std::min(queries, keys) / sequences;
    return std::min(visibility.band.left, tokens / 2) + std::min(visibility.band.right, tokens - tokens / 2);
  }
};

/// Per-row arrays are contiguous (batch, heads, queries). A row's log-sum-exp is lse + lse_residual, in exact
/// arithmetic; a row with no visible key has -inf and 0.
struct ForwardTensors {
  Tensor output;
  float* lse = nullptr;             // optional
  float* lse_residual = nullptr;    // optional
  void* output_residual = nullptr;  // optional, and null unless the dtype has 16 bits; see anyattn.h
};

struct BackwardTensors {
  Tensor output;
  const float* lse = nullptr;
  const float* lse_residual = nullptr;  // run_backward supplies it
  Tensor grad_output;
  const float* grad_lse = nullptr;  // optional
  Tensor grad_query, grad_key, grad_value;
  Tensor grad_mask;  // present with mask_gradient: contiguous in its own shape, with stride 0 on each axis of size 1
  const void* output_residual = nullptr;  // as in ForwardTensors

  /// The caller's own results, where those above come from running the forward again; else `lse` is null. A row for
  /// which `is_merged` holds must take these and assume no sum for its dS, or else give NaN.
  struct Given {
    Tensor output;
    const float* lse = nullptr;
    const float* lse_residual = nullptr;  // optional
  } given;
};

}  // namespace anyattn
