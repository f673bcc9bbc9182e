// What happens to a score whether or not it is masked: the scale, the softcap and dropout.
#pragma once

#include "attention/visibility/params.hpp"
#include "common/fragment.cuh"

namespace anyattn::kernels {

/// For one batch and head.
template <class Config>
class ScoreTransform {
 public:
  /// Whether the scores of a tile that nothing hides are just its scaled products, and its weights their exponentials.
  /// float32 keeps to the general path for its slightly smaller error.
  static constexpr bool kPlain = !Config::softcap && !Config::dropout && Config::element != DType::float32;

  DEVICE ScoreTransform(const Scoring& scoring, int batch, int head) : scoring_(scoring), batch_(batch), head_(head) {}

  /// The first half of the softcap. `scale` or ElementMask::apply does the rest.
  template <int Columns>
  DEVICE void squash(Fragment<Columns>& x) const {
    if constexpr (Config::softcap) {
      const float factor = scoring_.scale / scoring_.softcap;
#pragma unroll
      for (int i = 0; i < Fragment<Columns>::size; ++i) x[i] = tanhf(x[i] * factor);
    }
  }

  DEVICE float multiplier() const { return Config::softcap ? scoring_.softcap : scoring_.scale; }

  /// Turns the products of a tile that nothing hides or biases into scores, rounded as ElementMask::apply would.
  template <int Columns>
  DEVICE void scale(Fragment<Columns>& x) const {
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) x[i] = __fmul_rn(x[i], multiplier());
  }

  /// Calls `drop(i)` for each element of a warp's fragment that dropout removes. Both starts are multiples of 16.
  template <bool Transposed, int Columns, class Drop>
  DEVICE void for_dropped(int first_query, int first_key, const Drop& drop) const {
    if constexpr (Config::dropout) {
      const u64 seed = *scoring_.dropout_seed;
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) {
        const int i = j / 2 * 8 + j % 2;  // shares its draw with the elements 8 rows and 8 columns further on
        const int column = thread_column() + column_of(i);
        const auto draw = Dropout::draw(seed, batch_ * scoring_.sizes.heads + head_,
                                        first_query + (Transposed ? column : thread_row()),
                                        first_key + (Transposed ? thread_row() : column));
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int down = Transposed ? word % 2 : word / 2;
          const int across = Transposed ? word / 2 : word % 2;
          if (draw.word[word] < scoring_.dropout.threshold) drop(i + 2 * down + 4 * across);
        }
      }
    }
  }

  /// What the weights that dropout keeps are multiplied by.
  DEVICE static float kept_factor(const Scoring& scoring) { return Config::dropout ? scoring.dropout.factor : 1.f; }

 private:
  const Scoring& scoring_;
  int batch_, head_;
};

}  // namespace anyattn::kernels
