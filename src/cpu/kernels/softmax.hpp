// The softmax of a tile and its gradient.
//
// A score is scaled and rounded before anything is subtracted from it. One fused operation would leave the largest
// score up to half an ulp from the maximum, and the exponential of that overflows where scores are huge.
#pragma once

#include "cpu/kernels/floats.hpp"
#include "cpu/kernels/math.hpp"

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
//   sum' = sum * decay + sum(weights)      output' = output * decay, where decay = exp(maximum - maximum')
template <class Format, bool Dropped>
void softmax_step_as(const Scores& scores, const SoftmaxState& state) {
  using V = typename Format::V;
  constexpr int kPerWord = Format::kPerWord;
  constexpr int kGroup = 4;  // keys whose exponentials overlap in the pipeline
  const auto [values, keys, lanes, factor, dropout] = scores;
  const auto [maxima, sums, output, channels] = state;
  const V scale = V::all(factor);
  for (int lane = 0; lane < lanes; lane += V::kLanes) {
    const V previous = V::load(maxima + lane);
    const V maximum = max(column_maxima<V>(values, keys, lane) * scale, previous);
    maximum.store(maxima + lane);

    V sum = V::all(0);
    const auto weigh = [&, values = values, dropout = dropout](int first, int count) {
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
        Format::join_across(weights[i]).store(at(values, first / kPerWord + i, lane));
      }
    };
    int key = 0;
    for (; key + kGroup <= keys; key += kGroup) weigh(key, kGroup);
    if (key < keys) weigh(key, keys - key);

    const V decay = exponential(previous - maximum);
    fma(V::load(sums + lane), decay, sum).store(sums + lane);
    for (int channel = 0; channel < channels; ++channel) {
      (V::load(at(output, channel, lane)) * decay).store(at(output, channel, lane));
    }
  }
  clear_padding<Format>(values, keys, lanes);
}

template <class Format>
void softmax_step(const Scores& scores, const SoftmaxState& state) {
  if (scores.dropout.data != nullptr) return softmax_step_as<Format, true>(scores, state);
  softmax_step_as<Format, false>(scores, state);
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

//   probabilities = exp(scores - lse) * correction
//   gradients' = probabilities * (gradients * dropout - delta) * slopes      scores' = probabilities * dropout
// Words of pairs overwrite the first half of each row, which earlier steps have already read.
template <class Format, bool Capped, bool Dropped>
void softmax_gradient_as(const Scores tile, Matrix gradients, const RowTerms terms, const float* slopes, Matrix right) {
  using V = typename Format::V;
  constexpr int kPerWord = Format::kPerWord;
  const V scale = V::all(tile.scale);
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
          const V score = V::load(at(tile.values, key, lane)) * scale;
          probabilities[i] = exponential(score - V::load(terms.lse + lane)) * V::load(terms.correction + lane);
          V gradient = V::load(at(gradients, key, lane));
          if constexpr (Dropped) gradient = gradient * V::load(at(tile.dropout, key, lane));
          by_key[i] = probabilities[i] * (gradient - V::load(terms.delta + lane));
          if constexpr (Dropped) probabilities[i] = probabilities[i] * V::load(at(tile.dropout, key, lane));
          if constexpr (Capped) by_key[i] = by_key[i] * V::load(slopes + key * tile.values.stride + lane);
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
  // A product of whole tiles also adds to the gradients of the hidden keys that follow the last row.
  for (int key = tile.keys; key % Format::kDepthStep != 0; ++key) {
    for (int word = 0; word * kPerWord < tile.lanes; word += V::kLanes) {
      V::all(0).store(at(tile.values, key, word));
      V::all(0).store(at(gradients, key, word));
    }
  }
}

template <class Format>
Matrix softmax_gradient(const Scores& scores, Matrix gradients, const RowTerms& terms, const float* slopes,
                        Matrix spare) {
  // A matrix of floats serves as either operand.
  const Matrix right = Format::kPerWord == 1 ? gradients : spare;
  constexpr decltype(&softmax_gradient_as<Format, true, true>) kVariants[2][2] = {
      {softmax_gradient_as<Format, false, false>, softmax_gradient_as<Format, false, true>},
      {softmax_gradient_as<Format, true, false>, softmax_gradient_as<Format, true, true>}};
  kVariants[slopes != nullptr][scores.dropout.data != nullptr](scores, gradients, terms, slopes, right);
  return right;
}

template <class V>
void mask_gradient(const Scores& scores, Matrix gradients, const RowTerms& terms) {
  if (scores.dropout.data != nullptr) {
    return softmax_gradient_as<Floats<V>, false, true>(scores, gradients, terms, nullptr, gradients);
  }
  softmax_gradient_as<Floats<V>, false, false>(scores, gradients, terms, nullptr, gradients);
}

}  // namespace anyattn::cpu
