// The product K Q^T and its operands, exact or in 8 bits. Every pass takes its scores from here, so all get the same.
//
// In 8 bits the keys are centred. That lowers all of a query's scores, and so its lse, by one `shift`.
#pragma once

#include <cmath>

#include "cpu/tiling.hpp"

namespace anyattn::cpu {

class ScoreProduct {
 public:
  explicit ScoreProduct(const Tiling& tiling) : tiling_(tiling), bytes_(tiling.bytes()) {}

  Shape key_shape() const { return shape(kLeftOverChannels, tiling_.tile_keys); }
  Shape query_shape() const { return shape(kRightOverChannels, tiling_.tile_queries); }

  void pack_keys(const Tile& keys, Matrix to) const {
    const Block block = block_of(tiling_.problem.key, keys);
    if (bytes_ == nullptr) return tiling_.kernels.pack(block, kLeftOverChannels, to);
    bytes_->quantise_keys(block, tiling_.centre(keys.unit), to);
  }

  /// Writes `shifts` only in 8 bits.
  void pack_queries(const Tile& queries, Matrix to, float* shifts) const {
    const Block block = block_of(tiling_.problem.query, queries);
    if (bytes_ == nullptr) return tiling_.kernels.pack(block, kRightOverChannels, to);
    bytes_->quantise_queries(block, tiling_.lanes(queries), tiling_.centre(queries.unit), to, shifts);
    for (int lane = 0; lane < queries.count; ++lane) shifts[lane] *= tiling_.problem.scale;
  }

  void multiply(Matrix result, Matrix keys, Matrix queries, int rows, int lanes, Lookahead& lookahead) const {
    if (bytes_ != nullptr) return bytes_->multiply(result, keys, queries, rows, lanes, tiling_.head_size, lookahead);
    tiling_.kernels.multiply(result, keys, queries, rows, lanes, tiling_.head_size, false, lookahead);
  }

 private:
  Shape shape(OperandForm exact_form, int tokens) const {
    if (bytes_ == nullptr) return tiling_.operand(exact_form, tokens, tiling_.head_size);
    return Tiling::staggered(ceil_div(tiling_.head_size, kBytesPerWord) + kRowsAfterBytes, tokens);
  }

  const Tiling& tiling_;
  const ByteKernels* bytes_;
};

/// A finite lse, as the sum of two floats.
struct SplitLse {
  float value, residual;

  static SplitLse of_sum(double a, double b) {
    const auto value = float(a + b);
    return {value, float(std::abs(a) >= std::abs(b) ? a - value + b : b - value + a)};
  }
  /// The opposite shift gives `value` back, however large either is.
  SplitLse shifted(float shift) const {
    const SplitLse sum = of_sum(value, shift);
    return of_sum(sum.value, double{sum.residual} + residual);
  }
};

}  // namespace anyattn::cpu
