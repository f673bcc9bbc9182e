// Which keys each query sees: those that every part of a Visibility allows.
#pragma once

#include <cstdint>
#include <optional>

#include "core/tensor.hpp"

namespace anyattn {

/// Query i sees the keys i - left <= j <= i + right. Causal attention has right = 0.
struct Band {
  static constexpr int64_t kOpen = int64_t{1} << 40;  // past any length, and safe to add to one
  int64_t left = kOpen;
  int64_t right = kOpen;

  bool open() const { return left == kOpen && right == kOpen; }
};

/// Sequences packed along the token axis. The arrays hold count + 1 entries, on the tensors' device.
struct Packing {
  int64_t count = 0;
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
};

/// A key mask is the same for every query; a dense one is not.
enum class MaskKind { none, key, dense };

struct Visibility {
  Band band;  // a side that hides nothing is open
  std::optional<Packing> packing;
  MaskKind mask_kind = MaskKind::none;
  Tensor mask;  // boolean or additive; (batch, heads, queries, keys) in full, with stride 0 on every broadcast axis
};

}  // namespace anyattn
