// What turns the backward's products K Q^T into scores and exponents, in each precision.
#pragma once

#include "attention/quantise/quantised.cuh"

namespace anyattn::kernels {

/// A thread's entries of an array in shared memory with one for each column. If `Held`, it reads them at once.
template <int Columns, bool Held>
class ColumnValues {
 public:
  DEVICE explicit ColumnValues(const float* values) : values_(values) {
#pragma unroll
    for (int j = 0; j < (Held ? Columns / 4 : 0); ++j) held_[j] = of_column(values, j / 2 * 4 + j % 2);
  }
  DEVICE float operator[](int i) const { return Held ? held_[i / 4 * 2 + i % 2] : of_column(values_, i); }

 private:
  const float* values_;
  float held_[Columns / 4];
};

/// Each starts at the warp's first query or key.
struct TermSources {
  const float* lse2;
  const float* query_scales;  // these two in 8 bits
  const float* key_scales;
};

/// `Held` is for the lse.
template <int Columns, bool Held>
class ExactTerms {
 public:
  /// Whether `offset` serves a quick path under a dense mask.
  static constexpr bool kQuickUnderDense = true;

  DEVICE explicit ExactTerms(const TermSources& sources) : lse2_(sources.lse2) {}

  DEVICE float offset(int i) const { return -lse2_[i]; }
  DEVICE float exponent(float product, int i, float scale2) const { return fmaf(product, scale2, offset(i)); }
  DEVICE void restore(Fragment<Columns>& /*products*/) const {}

 private:
  ColumnValues<Columns, Held> lse2_;
};

/// `Biased` is as for `dequantise`.
template <int Columns, bool Held, bool Biased>
class QuantisedTerms {
 public:
  static constexpr bool kQuickUnderDense = false;

  DEVICE explicit QuantisedTerms(const TermSources& sources)
      : lse2_(sources.lse2),
        queries_(sources.query_scales),
        keys_{sources.key_scales[thread_row()], sources.key_scales[thread_row() + 8]} {}

  DEVICE float exponent(float product, int i, float scale2) const {
    const float factor = keys_[half_of(i)] * scale2;
    return fmaf(dequantise<Biased>(product, Biased ? shortened(factor) : factor), queries_[i], -lse2_[i]);
  }

  /// Makes them those of the queries and the centred keys.
  DEVICE void restore(Fragment<Columns>& products) const {
#pragma unroll
    for (int i = 0; i < products.size; ++i)
      products[i] = dequantise<Biased>(products[i], keys_[half_of(i)]) * queries_[i];
  }

 private:
  ColumnValues<Columns, Held> lse2_;
  ColumnValues<Columns, false> queries_;
  float keys_[2];
};

}  // namespace anyattn::kernels
