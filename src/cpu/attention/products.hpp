// The two products over channels, K Q^T and V dO^T, exact or in 8 bits. Every pass takes them from here, so all get the
// same numbers.
//
// In 8 bits the keys and the values are centred. That lowers all of a query's products by one `shift`, and so its lse
// or its delta too.
#pragma once

#include "attention/thresholds.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

class Product {
 public:
  static Product of_scores(const CpuTiling& tiling) {
    return {tiling, tiling.problem.key, tiling.key_centres, tiling.problem.precision != Precision::exact};
  }
  /// Those of the probabilities. Dropout would scale each one's shift differently.
  static Product of_gradients(const CpuTiling& tiling) {
    const bool fits = tiling.problem.dropout == 0 && tiling.value_size > 0 && tiling.value_size <= kMaxByteChannels;
    return {tiling, tiling.problem.value, tiling.value_centres, fits && of_scores(tiling).in_8_bits()};
  }

  bool in_8_bits() const { return bytes_ != nullptr; }
  Shape key_shape() const { return shape(kLeftOverChannels, tiling_.tile_keys); }
  Shape query_shape() const { return shape(kRightOverChannels, tiling_.tile_queries); }

  void pack_keys(const Tile& keys, Matrix to) const {
    if (!in_8_bits()) return tiling_.kernels.pack(block_of(keys_, keys), kLeftOverChannels, to);
    bytes_->quantise_keys(block_of(keys_, keys), centre_of(centres_, keys), to);
  }

  /// Writes `shifts`, which may be null, only in 8 bits.
  void pack_queries(const Tensor& from, const Tile& queries, Matrix to, float* shifts) const {
    if (!in_8_bits()) return tiling_.kernels.pack(block_of(from, queries), kRightOverChannels, to);
    bytes_->quantise_queries(block_of(from, queries), tiling_.lanes(queries), centre_of(centres_, queries), to, shifts);
  }

  void multiply(Matrix result, Matrix keys, Matrix queries, int rows, int lanes, Lookahead& lookahead) const {
    if (in_8_bits()) return bytes_->multiply(result, keys, queries, rows, lanes, depth(), lookahead);
    tiling_.kernels.multiply(result, keys, queries, rows, lanes, depth(), false, lookahead);
  }

  /// Each query's product with its own token of `from`, which stands where a key does. `spare` is an exact operand.
  void dots(float* result, const Tensor& from, const Tile& tile, Matrix queries, Matrix spare) const {
    if (in_8_bits()) return bytes_->dots_with_queries(result, block_of(from, tile), centre_of(centres_, tile), queries);
    tiling_.kernels.pack(block_of(from, tile), kRightOverChannels, spare);
    tiling_.kernels.column_dots(result, spare, queries, tiling_.lanes(tile), depth());
  }

 private:
  Product(const CpuTiling& tiling, const Tensor& keys, Matrix centres, bool in_8_bits)
      : tiling_(tiling), keys_(keys), centres_(centres), bytes_(in_8_bits ? tiling.target.bytes : nullptr) {}

  int depth() const { return int(keys_.shape[3]); }
  Shape shape(OperandForm exact_form, int tokens) const {
    if (!in_8_bits()) return tiling_.operand(exact_form, tokens, depth());
    return CpuTiling::staggered(ceil_div(depth(), kBytesPerWord) + kRowsAfterBytes, tokens);
  }

  const CpuTiling& tiling_;
  const Tensor& keys_;  // or the values
  Matrix centres_;
  const ByteKernels* bytes_;
};

/// A finite lse, as the sum of two floats.
struct SplitLse {
  float value, residual;

  static SplitLse of_sum(double a, double b) {
    const double sum = a + b;
    const double taken = sum - a;
    const double lost = (a - (sum - taken)) + (b - taken);
    const auto value = float(sum);
    return {value, float(sum - value + lost)};
  }
  /// The opposite shift gives `value` back, however large either is.
  SplitLse shifted(float shift) const {
    if (absorbs_shift(value, shift)) return *this;
    const SplitLse sum = of_sum(value, shift);
    return of_sum(sum.value, double{sum.residual} + residual);
  }
};

}  // namespace anyattn::cpu
