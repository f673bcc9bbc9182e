// An attention call as the back ends see it. Only validate.hpp makes these, so their sizes always agree.
#pragma once

#include <cstdint>
#include <optional>

#include "core/tensor.hpp"

namespace anyattn {

enum class Precision { exact, int8, int8_fp8 };

/// Query i sees the keys i - left <= j <= i + right. Causal attention has right = 0.
struct Band {
  static constexpr int64_t kOpen = int64_t{1} << 40;  // past any length, and safe to add to one
  int64_t left = kOpen;
  int64_t right = kOpen;

  bool open() const { return left == kOpen && right == kOpen; }
};

/// Sequences packed along the token axis. The arrays hold count + 1 entries, on the tensors' device and unchecked.
struct Packing {
  int64_t count = 0;
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
};

struct Problem {
  Tensor query, key, value;
  Tensor mask;  // if present, shaped (batch, heads, queries, keys) in full, with stride 0 on every broadcast axis

  int64_t batch = 0, heads = 0, kv_heads = 0;
  int64_t queries = 0, keys = 0;
  int64_t head_size = 0, value_size = 0;

  float scale = 1;
  float softcap = 0;  // 0: none
  double dropout = 0;
  const uint64_t* dropout_seed = nullptr;  // on the tensors' device; see dropout.hpp
  std::optional<Packing> packing;
  Band band;                               // a side that hides nothing is open
  Precision precision = Precision::exact;  // the lowest allowed; once planned, the one to use
  bool needs_backward = false;
  bool mask_gradient = false;
  bool deterministic = false;
  bool centre_keys = false;  // see ANYATTN_CENTRE_KEYS; 8-bit precisions always do

  DType dtype() const { return query.dtype; }
  Device device() const { return query.device; }
  /// Query heads for each key head.
  int64_t group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }
  /// Whether there is a mask and it is the same for every query.
  bool has_key_mask() const { return mask.present() && mask.strides[2] == 0; }
  bool has_dense_mask() const { return mask.present() && !has_key_mask(); }
};

/// Per-row arrays are contiguous (batch, heads, queries). A row's log-sum-exp is lse + lse_residual, in exact
/// arithmetic; a row with no visible key has -inf and 0.
struct ForwardTensors {
  Tensor output;
  float* lse = nullptr;           // optional
  float* lse_residual = nullptr;  // optional
};

struct BackwardTensors {
  Tensor output;
  const float* lse = nullptr;
  const float* lse_residual = nullptr;  // optional
  Tensor grad_output;
  const float* grad_lse = nullptr;  // optional
  Tensor grad_query, grad_key, grad_value;
  Tensor grad_mask;  // present with mask_gradient: contiguous in its own shape, with stride 0 on each axis of size 1
};

}  // namespace anyattn
