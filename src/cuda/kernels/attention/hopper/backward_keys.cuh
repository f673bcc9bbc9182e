// The backward's consumer warpgroups that own 64 keys each and sum their gradients. They also put dS in shared memory,
// for the warpgroup that makes the queries' gradient.
#pragma once

#include "attention/backward_step.cuh"
#include "attention/hopper/backward_factors.cuh"

namespace anyattn::kernels::hopper {

template <class Config, bool SumsKeys, bool SumsValues>
class KeyConsumer {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  static constexpr DType kElement = Config::element;
  using Scores = Fragment<Config::tile_queries>;
  using Packed = PackedFragment<kElement, Config::tile_queries>;
  using GradKey = Fragment<Layout::kKeyColumns>;
  using GradValue = Fragment<Layout::kValueColumns>;

  /// Wide heads leave registers for only one float32 tile. Then V dO^T starts once P is rounded, beside P dO, and dS is
  /// made from the rounded P.
  static constexpr bool kOneScoreTile = Config::one_score_tile && SumsKeys;
  static constexpr bool kEarlyGradWeights = SumsKeys && !kOneScoreTile;

  using Mask = ElementMask<Config>;
  using Biases = typename Layout::Biases;
  using Factors = BackwardFactors<Config>;
  using Step = BackwardStep<Config, false>;
  static_assert(!Config::softcap || !SumsKeys || !SumsValues, "a warpgroup holds one set of weights");

  /// Under dropout, that set is the one for dS, and dV takes it without its negative weights.
  static constexpr bool kSignedWeights = Config::dropout && SumsKeys && SumsValues;

 public:
  DEVICE KeyConsumer(const BackwardParams& params, Shared& shared, int warpgroup)
      : params_(params), shared_(shared), first_row_(Layout::kSplitRoles ? 0 : 64 * warpgroup) {}

  DEVICE void run() {
    for (;; work_at_.advance()) {
      shared_.work_ring.wait_full(work_at_);
      const int steps = uniform(work().steps);
      if (steps < 0) return;
      GradKey grad_key{};
      GradValue grad_value{};
      if (steps > 0) accumulate(steps, grad_key, grad_value);

      const BackwardWork<Config> done = work();
      shared_.work_ring.release(work_at_);
      if constexpr (SumsValues)
        done.deliver_grad_value(grad_value, first_row_of_warp(), {0, Config::value_size}, params_);
      if constexpr (SumsKeys) done.deliver_grad_key(grad_key, first_row_of_warp(), {0, Config::head_size}, params_);
    }
  }

 private:
  DEVICE const BackwardWork<Config>& work() const { return shared_.work[work_at_.stage()]; }
  DEVICE Step step_at(int step) const {
    return {params_,
            work(),
            Factors::statistics(shared_, query_at_.count),
            step,
            first_row_of_warp(),
            Factors::query_scales(shared_, query_at_.count),
            Factors::key_scales(shared_, work_at_.stage())};
  }
  DEVICE auto& grad_output(u32 count) const { return shared_.grad_output[count % Layout::kGradOutputStages]; }
  DEVICE auto previous() const { return query_at_.previous(); }
  DEVICE int first_row_of_warp() const { return first_row_ + 16 * warp_in_group(); }

  DEVICE void clean_hidden_keys() {
    if constexpr (SumsKeys) {
      if constexpr (Mask::kCleansKeys) {
        shared_.key[work_at_.stage()].edit_rows(first_row_, [](uint4& run) { run = made_finite<kElement>(run); });
      } else {
        const int row = first_row_ + int(threadIdx.x % 64);
        const bool hidden = work().mask(params_).hides_key(work().first_key + row);
        const auto clear = [&](auto& tile) { tile.edit_row(row, [](uint4& run) { run = {}; }); };
        if (warp_in_group() < 2 && hidden) clear(shared_.key[work_at_.stage()]);
        if (warp_in_group() >= 2 && hidden) clear(shared_.value[work_at_.stage()]);
      }
      ptx::fence_async();
    }
    ptx::named_sync(1, 128 * Layout::kKeyWarpgroups);
  }

  /// Each warp centres its own rows. Publishing its first dS publishes them too.
  DEVICE void centre_keys() {
    if constexpr (Layout::kSplitRoles && !Layout::kCentredTile) ptx::named_sync(1, 128 * Layout::kKeyWarpgroups);
    if constexpr (SumsKeys) {
      const float* centre[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        centre[half] = Config::packed ? work().centre(first_row_of_warp() + thread_row() + 8 * half, params_)
                                      : shared_.centre[work_at_.stage()];
      }
      const int row = ptx::opaque(first_row_of_warp() + lane() % 16);  // or the addresses are hoisted and spill
#pragma unroll
      for (int step = 0; step < Layout::KeyTile::column_steps; ++step) {
        u32 pairs[4];
        ptx::load_matrices(pairs, shared_.key[work_at_.stage()].address(row, step, lane() / 16));
#pragma unroll
        for (int i = 8 * step; i < smaller(8 * step + 8, GradKey::size); i += 2) {
          PairCentre<kElement>(of_column(centre[half_of(i)], i), of_column(centre[half_of(i)], i + 1))
              .subtract_from(pairs[i / 2 % 4]);
        }
        ptx::store_matrices(shared_.key_of_grad_query(work_at_.stage()).address(row, step, lane() / 16), pairs);
      }
    }
  }

  DEVICE void accumulate(int steps, GradKey& grad_key, GradValue& grad_value) {
    query_at_.keep_uniform();
    scores_at_.keep_uniform();
    const bool partial = any_lane(work().partial != 0);
    if (Mask::kCleansKeys || (Mask::kHidesKeys && partial)) clean_hidden_keys();
    ResidentRows<Operands<Config>::of_scores, typename Layout::KeyFactor, Config::keys_in_registers> keys(
        Factors::keys(shared_, work_at_.stage()), first_row_);
    ResidentRows<kElement, typename Layout::ValueTile, Config::values_in_registers> values(
        shared_.value[work_at_.stage()], first_row_);
    if constexpr (Layout::kSubtractsCentre) centre_keys();

    Scores scores, grad_weights;
    Packed weights, grad_scores;
    int extreme;

    const auto start_grad_weights = [&] {
      values.start_product(grad_weights, grad_output(query_at_.count));
      ptx::wgmma_commit();
    };
    const auto start_grad_value = [&] {
      start_adding(grad_value, weights, grad_output(query_at_.count));
      ptx::wgmma_commit();
    };
    const auto start_scores = [&] {
      Factors::wait(shared_, query_at_.count);
      if constexpr (kEarlyGradWeights) Factors::wait_for_rest(shared_, query_at_.count);
      extreme = step_at(0).statistics.extreme;  // before the products fill the queue to shared memory
      const auto terms = step_at(0).template terms<Factors::kHoldsStatistics>();
      ptx::wgmma_fence();
      keys.start_product(scores, Factors::queries(shared_, query_at_.count));
      ptx::wgmma_commit();
      if constexpr (kEarlyGradWeights) start_grad_weights();
      return terms;
    };
    const auto dense_tile = [&](int step) {
      return work().dense_tile(step, first_row_of_warp(), Biases::staged(shared_, query_at_.count), params_);
    };
    const auto needs_general_step = [&](int step, const auto& dense) {
      return step_at(step).needs_general_step(extreme, dense) || partial;
    };
    const auto to_weights = [&](int step, const auto& dense, bool general, const auto& terms) {
      Scores value_weights;
      pin(scores);
      step_at(step).to_weights(scores, value_weights, dense, general, terms);
      if constexpr (Step::kTwoWeights && !SumsKeys) scores = value_weights;
      pin(scores);
      Biases::release(shared_, query_at_.count);
    };
    // Leaves the operands of start_sums in `weights` and `grad_scores`.
    const auto differentiate = [&](int step, bool general) {
      if constexpr (!kEarlyGradWeights) Factors::wait_for_rest(shared_, query_at_.count);
      if constexpr (SumsValues || kOneScoreTile) weights.round_from(scores);
      constexpr bool kEarlyValues = kOneScoreTile && SumsValues && !kSignedWeights;
      if constexpr (kOneScoreTile) {
        pin(weights);
        if constexpr (kEarlyValues) {
          pin(grad_value);
        } else if constexpr (kElement == DType::float16 && Layout::kKeyColumns > 224) {
          u32 all = 0;  // or the rounding sinks below the product, and the scores spill
#pragma unroll
          for (const u32 pair : weights.x) all ^= pair;
          ptx::scheduling_fence(all);
        } else {
          ptx::scheduling_fence();
        }
        ptx::wgmma_fence();
        start_grad_weights();
        if constexpr (kEarlyValues) start_grad_value();
      }
      const auto deltas = step_at(step).template deltas<Factors::kHoldsStatistics>();
      if constexpr (kOneScoreTile) ptx::wgmma_wait<int(kEarlyValues)>();
      if constexpr (SumsKeys) {
        pin(grad_weights);
        step_at(step).differentiate(
            grad_weights, [&](int i) { return kOneScoreTile ? weights.widened(i) : scores[i]; }, general, deltas);
        step_at(step).add_to_mask(grad_weights);
#pragma unroll
        for (int i = 0; i < (kSignedWeights ? Packed::size : 0); ++i)
          weights.x[i] = ptx::without_negatives<kElement>(weights.x[i]);
        if constexpr (kOneScoreTile && kSignedWeights) {
          pin(grad_value, weights, grad_weights);
          ptx::wgmma_fence();
          start_grad_value();
        }
        if constexpr (kOneScoreTile && SumsValues) {
          pin(grad_weights);
          ptx::wgmma_wait<0>();
          ptx::scheduling_fence();
          pin(grad_value, weights, grad_weights);
        }
        grad_scores.round_from(grad_weights);
      }
      Factors::release(shared_, query_at_.count);
      query_at_.advance();
    };
    const auto pin_sums = [&] {
      if constexpr (SumsValues && !kOneScoreTile) pin(grad_value, weights);
      if constexpr (SumsKeys) pin(grad_key, grad_scores);
    };
    const auto start_sums = [&] {
      pin_sums();
      ptx::wgmma_fence();
      if constexpr (SumsValues && !kOneScoreTile) start_adding(grad_value, weights, grad_output(previous().count));
      if constexpr (SumsKeys) start_adding(grad_key, grad_scores, shared_.query[previous().stage()]);
      ptx::wgmma_commit();
    };
    const auto publish = [&] {
      if constexpr (SumsKeys) {
        shared_.scores_ring.wait_empty(scores_at_);
        shared_.grad_scores[scores_at_.stage()].store(first_row_of_warp(), grad_scores);
        shared_.scores_ring.publish(scores_at_);
        scores_at_.advance();
      }
    };
    const auto finish_sums = [&] {
      ptx::wgmma_wait<0>();
      pin_sums();
      shared_.query_ring.release(previous());
      if constexpr (Config::one_score_tile) {
        ptx::scheduling_fence();
        pin(scores);
      }
    };

    const auto first_terms = start_scores();
    const auto first_dense = dense_tile(0);
    Biases::wait(shared_, query_at_.count);
    ptx::wgmma_wait<int(kEarlyGradWeights)>();
    const bool first_general = needs_general_step(0, first_dense);
    to_weights(0, first_dense, first_general, first_terms);
    ptx::wgmma_wait<0>();
    differentiate(0, first_general);

    // Each later tile's exponentials run beside the sums of the tile before.
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const auto terms = start_scores();
      start_sums();
      const auto dense = dense_tile(step);
      const bool general = needs_general_step(step, dense);
      publish();
      Biases::wait(shared_, query_at_.count);
      ptx::wgmma_wait<int(kEarlyGradWeights) + 1>();
      to_weights(step, dense, general, terms);
      finish_sums();
      differentiate(step, general);
    }
    start_sums();
    publish();
    finish_sums();
  }

  const BackwardParams& params_;
  Shared& shared_;
  int first_row_;
  Cursor<Layout::kWorkStages> work_at_;
  Cursor<Layout::kQueryStages> query_at_;
  Cursor<Layout::kScoreStages> scores_at_;
};

}  // namespace anyattn::kernels::hopper
