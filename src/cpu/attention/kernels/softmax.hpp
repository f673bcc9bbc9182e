// The softmax of a tile and its gradient.
//
// A score is scaled and rounded before anything is subtracted from it. One fused operation would leave the largest
// score up to half an ulp from the maximum, and the exponential of that overflows where scores are huge.
#pragma once

#include "cpu/attention/kernels/floats.hpp"
#include "cpu/attention/kernels/math.hpp"

namespace anyattn::cpu {

/// The largest value of each of a vector of columns, ignoring NaN.
template <class V>
ANYATTN_INLINE V column_maxima(Matrix values, int rows, int column) {
  constexpr int kChains = 4;  // independent, to hide the latency of `max`
  V maxima[kChains] = {V::all(-kInfinity), V::all(-kInfinity), V::all(-kInfinity), V::all(-kInfinity)};
  int row = 0;
  for (; row + kChains <= rows; row += kChains) {
    ANYATTN_UNROLL
    for (int i = 0; i < kChains; ++i) maxima[i] = max(V::load(at(values, row + i, column)), maxima[i]);
  }
  for (; row < rows; ++row) maxima[0] = max(V::load(at(values, row, column)), maxima[0]);
  return max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]));
}

/// Zeros the rows of a right operand between its last key and the end of its padded depth.
template <class Format>
ANYATTN_INLINE void clear_padding(Matrix operand, int keys, int lanes) {
  using V = typename Format::V;
  for (int word = steps(keys, Format::kPerWord); word < depth_words<Format>(keys); ++word) {
    for (int lane = 0; lane < lanes; lane += V::kLanes) V::all(0).store(at(operand, word, lane));
  }
}

//   maximum' = max(maximum, scores)        weights = exp(scores - maximum')
//   sum' = sum * rescale + sum(weights)      output' = output * rescale, where rescale = exp(maximum - maximum')
template <class Format, bool Dropped, bool SumsRounded>
void online_softmax_as(const Scores& scores, const SoftmaxState& state) {
  using V = typename Format::V;
  constexpr int kPerWord = Format::kPerWord;
  constexpr int kGroup = 4;  // keys whose exponentials overlap in the pipeline
  const auto [values, keys, lanes, factor, dropout, normalised] = scores;
  const auto [maxima, sums, rounded_sums, output, channels] = state;
  V one[kPerWord];
  for (V& value : one) value = V::all(1);
  [[maybe_unused]] const V ones = Format::join_across(one);
  const V scale = V::all(factor);
  for (int lane = 0; lane < lanes; lane += V::kLanes) {
    const V previous = V::load(maxima + lane);
    const V maximum = max(column_maxima<V>(values, keys, lane) * scale, previous);
    maximum.store(maxima + lane);

    V sum = V::all(0);
    V rounded_sum = V::all(0);
    const auto exponentiate = [&, values = values, dropout = dropout](int first, int count) {
      V weights[kGroup / kPerWord][kPerWord];
      V subtotal = V::all(0);
      ANYATTN_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const V weight = i < count ? exponential(V::load(at(values, first + i, lane)) * scale - maximum) : V::all(0);
        weights[i / kPerWord][i % kPerWord] =
            Dropped && i < count ? weight * V::load(at(dropout, first + i, lane)) : weight;
        subtotal = i == 0 ? weight : subtotal + weight;
      }
      sum = sum + subtotal;
      ANYATTN_UNROLL
      for (int i = 0; i < kGroup / kPerWord; ++i) {
        const V word = Format::join_across(weights[i]);
        word.store(at(values, first / kPerWord + i, lane));
        if constexpr (SumsRounded) rounded_sum = Format::dot(word, ones, rounded_sum);
      }
    };
    int key = 0;
    for (; key + kGroup <= keys; key += kGroup) exponentiate(key, kGroup);
    if (key < keys) exponentiate(key, keys - key);

    const V rescale = exponential(previous - maximum);
    fma(V::load(sums + lane), rescale, sum).store(sums + lane);
    if constexpr (SumsRounded) fma(V::load(rounded_sums + lane), rescale, rounded_sum).store(rounded_sums + lane);
    for (int channel = 0; channel < channels; ++channel) {
      (V::load(at(output, channel, lane)) * rescale).store(at(output, channel, lane));
    }
  }
  clear_padding<Format>(values, keys, lanes);
}

template <class Format>
void online_softmax(const Scores& scores, const SoftmaxState& state) {
  if (scores.dropout.data != nullptr) return online_softmax_as<Format, true, false>(scores, state);
  if (state.rounded_sum != nullptr) return online_softmax_as<Format, false, (Format::kPerWord > 1)>(scores, state);
  online_softmax_as<Format, false, false>(scores, state);
}

template <class V>
void divide_columns(Matrix matrix, int rows, int columns, const float* divisors) {
  const V zero = V::all(0);
  for (int column = 0; column < columns; column += V::kLanes) {
    const V divisor = V::load(divisors + column);
    const V inverse = V::all(1) / divisor;
    for (int row = 0; row < rows; ++row) {
      if_equal(divisor, zero, zero, V::load(at(matrix, row, column)) * inverse).store(at(matrix, row, column));
    }
  }
}

template <class V>
ANYATTN_INLINE V probabilities_at(const Scores& tile, const RowTerms& terms, int key, int lane) {
  const V score = V::load(at(tile.values, key, lane)) * V::all(tile.scale);
  return exponential(score - V::load(terms.lse + lane)) * V::load(terms.correction + lane);
}

/// The sum of add(key, sum) over the keys. Partial sums gather less rounding error, and overlap in the pipeline.
template <class V, class Add>
ANYATTN_INLINE V sum_over_keys(int keys, const Add& add) {
  constexpr int kGroup = 8;
  V total = V::all(0);
  int key = 0;
  for (; key + kGroup <= keys; key += kGroup) {
    V sum = V::all(0);
    ANYATTN_UNROLL
    for (int i = 0; i < kGroup; ++i) sum = add(key + i, sum);
    total = total + sum;
  }
  V rest = V::all(0);
  for (; key < keys; ++key) rest = add(key, rest);
  return total + rest;
}

template <class V, bool Dropped>
void average_gradients_as(const Scores tile, Matrix gradients, const RowTerms terms, float* totals) {
  for (int lane = 0; lane < tile.lanes; lane += V::kLanes) {
    const auto gradient = [&](int key) {
      const V undropped = V::load(at(gradients, key, lane));
      return Dropped ? undropped * V::load(at(tile.dropout, key, lane)) : undropped;
    };
    V mean = V::all(0);
    const V total = sum_over_keys<V>(tile.keys, [&](int key, V sum) {
      const V probability = probabilities_at<V>(tile, terms, key, lane);
      probability.store(at(tile.values, key, lane));
      mean = fma(probability, gradient(key), mean);
      return sum + probability;
    });
    const V rest = sum_over_keys<V>(
        tile.keys, [&](int key, V sum) { return fma(V::load(at(tile.values, key, lane)), gradient(key) - mean, sum); });
    total.store(totals + lane);
    mean.store(terms.mean + lane);
    rest.store(terms.delta + lane);
  }
}

template <class V>
void average_gradients(Scores& scores, Matrix gradients, const RowTerms& terms, float* totals) {
  const bool dropped = scores.dropout.data != nullptr;
  (dropped ? average_gradients_as<V, true> : average_gradients_as<V, false>)(scores, gradients, terms, totals);
  scores.normalised = true;
}

//   gradients' = probabilities * (gradients * dropout - delta) * slopes      scores' = probabilities * dropout
// Words of pairs overwrite the first half of each row, which earlier steps have already read.
template <class Format, bool Normalised, bool Plain>
void softmax_gradient_as(const Scores tile, Matrix gradients, const RowTerms terms, const float* slopes,
                         Matrix row_sums, Matrix right) {
  using V = typename Format::V;
  constexpr int kPerWord = Format::kPerWord;
  const bool dropped = !Plain && tile.dropout.data != nullptr;
  const bool capped = !Plain && slopes != nullptr;
  for (int first = 0; first < tile.keys; first += kPerWord) {
    for (int word = 0; word * kPerWord < tile.lanes; word += V::kLanes) {
      V by_vector[kPerWord][kPerWord];
      ANYATTN_UNROLL
      for (int row = 0; row < kPerWord; ++row) {
        const int key = first + row;
        if (key >= tile.keys) {
          for (int i = 0; i < kPerWord; ++i) by_vector[i][row] = V::all(0);
          continue;
        }
        V probabilities[kPerWord];
        V by_key[kPerWord];
        ANYATTN_UNROLL
        for (int i = 0; i < kPerWord; ++i) {
          const int lane = word * kPerWord + i * V::kLanes;
          probabilities[i] =
              Normalised ? V::load(at(tile.values, key, lane)) : probabilities_at<V>(tile, terms, key, lane);
          V gradient = V::load(at(gradients, key, lane));
          if (dropped) gradient = gradient * V::load(at(tile.dropout, key, lane));
          if (Normalised) gradient = gradient - V::load(terms.mean + lane);
          by_key[i] = probabilities[i] * (gradient - V::load(terms.delta + lane));
          const V slope = capped ? V::load(slopes + key * tile.values.stride + lane) : V::all(1);
          if (!Plain && row_sums.data != nullptr) {
            const auto add = [&](RowSum sum, V term) {
              (V::load(at(row_sums, sum, lane)) + term).store(at(row_sums, sum, lane));
            };
            add(kGradientSum, by_key[i] * slope);
            add(kUncappedSum, by_key[i]);
            add(kSlopeSum, probabilities[i] * slope);
          }
          if (dropped) probabilities[i] = probabilities[i] * V::load(at(tile.dropout, key, lane));
          if (capped) by_key[i] = by_key[i] * slope;
          by_vector[i][row] = by_key[i];
        }
        Format::join_along(probabilities).store(at(tile.values, key, word));
        Format::join_along(by_key).store(at(gradients, key, word));
      }
      if constexpr (kPerWord > 1) {
        ANYATTN_UNROLL
        for (int i = 0; i < kPerWord; ++i) {
          Format::join_across(by_vector[i]).store(at(right, first / kPerWord, word * kPerWord + i * V::kLanes));
        }
      }
    }
  }
  clear_padding<Format>(right, tile.keys, tile.lanes);
}

template <class Format>
Matrix softmax_gradient(const Scores& scores, Matrix gradients, const RowTerms& terms, const float* slopes,
                        Matrix row_sums, Matrix spare) {
  // A matrix of floats serves as either operand.
  const Matrix right = Format::kPerWord == 1 ? gradients : spare;
  constexpr decltype(&softmax_gradient_as<Format, true, true>) kVariants[2][2] = {
      {softmax_gradient_as<Format, false, false>, softmax_gradient_as<Format, false, true>},
      {softmax_gradient_as<Format, true, false>, softmax_gradient_as<Format, true, true>}};
  const bool plain = slopes == nullptr && scores.dropout.data == nullptr && row_sums.data == nullptr;
  kVariants[scores.normalised][plain](scores, gradients, terms, slopes, row_sums, right);
  return right;
}

template <class V>
void mask_gradient(const Scores& scores, Matrix gradients, const RowTerms& terms) {
  softmax_gradient<Floats<V>>(scores, gradients, terms, nullptr, {}, {});
}

}  // namespace anyattn::cpu
