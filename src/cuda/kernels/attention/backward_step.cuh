// The arithmetic between the backward's products. Every matrix is transposed, so that its rows are keys and it can feed
// the next product from registers:
//
//   P = exp(scale K Q^T + mask - lse)     dS = P * (V dO^T - delta)     dV += P dO     dK += dS Q     dQ += dS^T K
#pragma once

#include "attention/backward_terms.cuh"
#include "attention/backward_work.cuh"

namespace anyattn::kernels {

/// exp(score - lse) / 2^residual2. Rounding an exponent near -12, as a long row has, would cost float32 three bits.
template <DType Element>
DEVICE float weight_of(float score, float lse, float residual2) {
  if constexpr (Element != DType::float32) return ptx::exp2(fmaf(score - lse, kLog2e, -residual2));
  constexpr float kRestOfLog2e = 1.925963e-8f;
  float lost = 0;
  shift_exactly(score, lost, -lse);
  const float exponent = __fmul_rn(score, kLog2e);
  const float rest = fmaf(score, kRestOfLog2e, fmaf(lost, kLog2e, fmaf(score, kLog2e, -exponent) - residual2));
  return ptx::select(exponent < -200, 0.f, ptx::exp2(exponent) * ptx::exp2(rest));
}

/// A warp's 16 keys against one tile of queries. `Biased` is as for `dequantise`.
template <class Config, bool Biased>
struct BackwardStep {
  using Scores = Fragment<Config::tile_queries>;

  /// Whether dV and dS take different weights.
  static constexpr bool kTwoWeights = Config::dropout || Config::softcap;

  template <bool Held>
  using Terms =
      Either<Config::int8, QuantisedTerms<Config::tile_queries, Held, Biased>, ExactTerms<Config::tile_queries, Held>>;

  template <class Dense>
  static constexpr bool kQuickUnder = Dense::kQuick&& Terms<false>::kQuickUnderDense;

  const BackwardParams& params;
  const BackwardWork<Config>& work;
  const RowStatistics& statistics;
  int step, row;
  const float* query_scales = nullptr;  // in 8 bits: those of the statistics' queries, and of the work tile's keys
  const float* key_scales = nullptr;

  /// What `to_weights` and `differentiate` read of shared memory. A kernel with registers to spare has it `Held` early.
  template <bool Held>
  DEVICE Terms<Held> terms() const {
    return Terms<Held>({statistics.lse2 + first_column(), query_scales + first_column(), key_scales + row});
  }
  template <bool Held>
  DEVICE ColumnValues<Config::tile_queries, Held> deltas() const {
    return ColumnValues<Config::tile_queries, Held>(statistics.delta + first_column());
  }

  /// Whether `to_weights` must take its general path, the work tile's `partial` aside, given the statistics' `extreme`.
  /// The whole warp must call it.
  template <class Dense>
  DEVICE bool needs_general_step(int extreme, const Dense& dense) const {
    if constexpr (ElementMask<Config>::kIsolates && Config::tile_queries < kStatisticsRows)
      extreme &= ((1 << Config::tile_queries / 16) - 1) << work.first_query(step) % kStatisticsRows / 16;
    return !ScoreTransform<Config>::kPlain || (dense.partial && !kQuickUnder<Dense>) ||
           any_lane(extreme != 0 || work.mask(params).cuts(work.first_query(step), work.first_key));
  }

  /// Turns products into the weights for dS. With kTwoWeights these carry the softcap's slope and are negative where
  /// dropped, and `value_weights` gets those for dV.
  template <class Dense>
  DEVICE void to_weights(Scores& x, Scores& value_weights, const Dense& dense, bool general) const {
    to_weights(x, value_weights, dense, general, terms<false>());
  }
  template <class Dense>
  DEVICE void to_weights(Scores& x, Scores& value_weights, const Dense& dense, bool general, const auto& terms) const {
    if (ScoreTransform<Config>::kPlain && !general) {
      to_weights_quickly(x, dense, terms);
      if constexpr (kTwoWeights) value_weights = x;
    } else {
      terms.restore(x);
      to_weights_in_general(x, value_weights, dense);
    }
    const auto drop = [&](int i) {
      value_weights[i] = 0;
      x[i] = -x[i];
    };
    ScoreTransform<Config>(params.scoring, work.batch, work.head)
        .template for_dropped<true, 0, Scores::size>(work.first_query(step), work.first_key + row, drop);
  }

  /// Turns V dO^T into dS. `weight(i)` is what `to_weights` left in x[i].
  template <class Weight>
  DEVICE void differentiate(Scores& x, const Weight& weight, bool general) const {
    differentiate(x, weight, general, deltas<false>());
  }
  template <class Weight>
  DEVICE void differentiate(Scores& x, const Weight& weight, bool general, const auto& deltas) const {
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) {
      if constexpr (Config::dropout) x[i] = weight(i) > 0 ? x[i] * params.scoring.dropout.factor : 0.f;
      x[i] = (x[i] - deltas[i]) * (Config::dropout ? fabsf(weight(i)) : weight(i));
    }
    if (ElementMask<Config>::kIsolates && general) {
#pragma unroll
      for (int i = 0; i < Scores::size; ++i) x[i] = weight(i) == 0 ? 0.f : x[i];
    }
  }

  /// Adds dS to the mask's gradient, if that is wanted.
  DEVICE void add_to_mask(const Scores& x) const {
    if constexpr (Config::mask_gradient) {
      const View& gradient = params.grad_mask;
      const int query = work.first_query(step) + thread_column();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = work.first_key + row + thread_row() + 8 * half;
        const int columns = key < params.scoring.sizes.keys ? params.scoring.sizes.queries - query : 0;
        float* start = row_of<float>(gradient, work.batch, work.head, query) + key * gradient.channel_stride;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < Scores::size; ++i) {
          if (half_of(i) != half || column_of(i) >= columns) continue;
          sum += x[i];
          if (gradient.token_stride != 0) atomicAdd(start + column_of(i) * gradient.token_stride, x[i]);
        }
        sum = quad_sum(sum);
        if (gradient.token_stride == 0 && thread_column() == 0 && columns > 0) atomicAdd(start, sum);
      }
    }
  }

 private:
  template <class Dense>
  DEVICE void to_weights_quickly(Scores& x, const Dense& dense, const auto& terms) const {
    if constexpr (kQuickUnder<Dense>) {
      if (dense.partial) {
        // A query that sees a NaN has it in its lse.
        return dense.template for_each<0, Scores::size>([&](int i, auto entry) {
          x[i] = ptx::exp2(masked_exponent<true>(x[i], params.scoring.scale, terms.offset(i), entry));
        });
      }
    }
    const float scale2 = params.scoring.scale * kLog2e;
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) x[i] = ptx::exp2(terms.exponent(x[i], i, scale2));
  }

  template <class Dense>
  DEVICE void to_weights_in_general(Scores& x, Scores& value_weights, const Dense& dense) const {
    // Round each score as the forward's online step did, and subtract the two halves of lse one after the other.
    const ScoreTransform<Config> transform(params.scoring, work.batch, work.head);
    const ElementMask<Config> mask = work.mask(params);
    transform.squash(x);
    const Scores squashed = x;
    mask.template apply<true>(x, transform, dense, true, work.first_query(step), work.first_key + row);
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) {
      const float weight =
          weight_of<Config::element>(x[i], of_query(statistics.lse, i), of_query(statistics.residual2, i));
      x[i] = ElementMask<Config>::kIsolates && x[i] == -infinity() ? 0.f : weight;
      if constexpr (kTwoWeights) value_weights[i] = x[i];
      if constexpr (Config::softcap) x[i] *= fmaxf(fmaf(-squashed[i], squashed[i], 1.f), 0.f);  // 0 for a hidden NaN
    }
  }

  DEVICE int first_column() const {
    return Config::tile_queries < kStatisticsRows ? work.first_query(step) % kStatisticsRows : 0;
  }
  DEVICE float of_query(const float* values, int i) const { return of_column(values + first_column(), i); }
};

}  // namespace anyattn::kernels
