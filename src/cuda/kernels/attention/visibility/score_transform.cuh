// What happens to a score whether or not it is masked: the scale, the softcap and dropout.
#pragma once

#include "attention/visibility/params.hpp"
#include "common/fragment.cuh"
#include "ptx/mma.cuh"

namespace anyattn::kernels {

/// For one batch and head.
template <class Config>
class ScoreTransform {
 public:
  /// Whether the scores of a tile that nothing hides are just its scaled products. float32 keeps to the general path
  /// for its slightly smaller error.
  static constexpr bool kPlain = !Config::softcap && Config::element != DType::float32;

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

  /// Calls `drop(i)` for each element from `From` up to `To` of a warp's fragment that dropout removes. Those two are
  /// multiples of 8, and both starts multiples of 16. The whole warp must call it.
  template <bool Transposed, int From, int To, class Drop>
  DEVICE void for_dropped(int first_query, int first_key, const Drop& drop) const {
    if constexpr (Config::dropout) {
      const u64 seed = *scoring_.dropout_seed;
      const u32 threshold = scoring_.dropout.threshold << 16;
#pragma unroll
      for (int first = From; first < To; first += 8) {
        const auto draw = Dropout::draw<ptx::WideProduct>(seed, u32(batch_ * scoring_.sizes.heads + head_),
                                                          first_query + thread_row() + (Transposed ? 2 * first : 0),
                                                          first_key + thread_column() + (Transposed ? 0 : 2 * first));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const u32 pair = Transposed ? ptx::transposed_matrix(draw.word[j / 2 + j % 2 * 2]) : draw.word[j];
          if (pair << 16 < threshold) drop(first + 2 * j);
          if (pair < threshold) drop(first + 2 * j + 1);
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
