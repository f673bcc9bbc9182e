// The arguments that any operator's kernels are built from.
//
// Each params.hpp also lists the fields of its kernels' `Config`, as X(type, name, a value for the linter). The host
// makes a struct of each list; see cuda/runtime/config.hpp.
#pragma once

#include "ptx/types.hpp"

#define ANYATTN_REPACK_FIELDS(X) X(DType, element, DType::bfloat16)

namespace anyattn::kernels {

/// A view with axes (batch, heads, tokens, channels); a mask's last two are (queries, keys). Strides count elements.
struct View {
  void* data;
  i64 batch_stride, head_stride, token_stride, channel_stride;
};

/// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  unsigned value, multiplier = 0, shift = 0;

  explicit Divisor(unsigned divisor) : value(divisor) {
    while ((1U << shift) < value) ++shift;
    multiplier = unsigned((((i64{1} << shift) - value) << 32) / value + 1);
  }
  unsigned quotient(unsigned n) const { return (unsigned(1ULL * n * multiplier >> 32) + n) >> shift; }
  unsigned remainder(unsigned n) const { return n - quotient(n) * value; }
};

/// The tokens from `first` up to `end`.
struct Span {
  int first, end;
};

struct RepackParams {
  View source, destination;
  i64 rows;
  int heads, tokens, channels, padded_channels;
  bool aligned;  // whether the source's rows are, too
};

}  // namespace anyattn::kernels
