// The backward's warpgroups that own 64 keys each. For each tile of queries, with every matrix transposed so that its
// rows are keys and it can feed the next product from registers:
//
//   P = exp(scale K Q^T + mask - lse)     dS = P * (V dO^T - delta)     dV += P dO     dK += dS Q
//
// dS also goes to shared memory, for the warpgroup that makes the queries' gradient.
#pragma once

#include "hopper/backward_layout.cuh"
#include "mask.cuh"

namespace anyattn::kernels::hopper {

template <class Config, bool SumsKeys, bool SumsValues>
class KeyWorker {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  static constexpr DType kElement = Config::element;
  using Scores = Fragment<kBackwardQueries>;
  using Packed = PackedFragment<kElement, kBackwardQueries>;
  using GradKey = Fragment<Layout::kKeyColumns>;
  using GradValue = Fragment<Layout::kValueColumns>;

  /// Wide heads leave registers for only one float32 tile. Then V dO^T starts once P is rounded, beside P dO, and dS is
  /// made from the rounded P.
  static constexpr bool kLean = Config::lean && SumsKeys;
  static constexpr bool kEarlyGradWeights = SumsKeys && !kLean;

 public:
  DEVICE KeyWorker(const BackwardParams& params, Shared& shared, int warpgroup)
      : params_(params), shared_(shared), first_row_(Layout::kSplitRoles ? 0 : 64 * warpgroup) {}

  DEVICE void run() {
    for (;; job_at_.advance()) {
      shared_.job_ring.wait_full(job_at_);
      const int tiles = uniform(job().tiles);
      if (tiles < 0) return;
      GradKey grad_key{};
      GradValue grad_value{};
      if (tiles > 0) accumulate(tiles, grad_key, grad_value);

      const BackwardJob done = job();
      shared_.job_ring.release(job_at_);
      if constexpr (SumsValues) {
        deliver<Config::value_size>(grad_value, done, params_.gradients.value, params_.buffers.value_sums);
      }
      if constexpr (SumsKeys) {
        grad_key.scale_rows({params_.scale, params_.scale});
        deliver<Config::head_size>(grad_key, done, params_.gradients.key, params_.buffers.key_sums);
      }
    }
  }

 private:
  DEVICE const BackwardJob& job() const { return shared_.job[job_at_.stage()]; }
  DEVICE Mask<Config> mask() const { return {params_.mask, params_.sizes, job().batch, job().head}; }
  DEVICE auto previous() const { return query_at_.previous(); }
  DEVICE int first_row_of_warp() const { return first_row_ + 16 * warp_in_group(); }

  /// A hidden key's weight is 0, but 0 times a NaN or an overflow in its row of K or V would still spoil dQ.
  DEVICE void clear_hidden_keys() {
    const int row = first_row_ + int(threadIdx.x % 64);
    if (SumsKeys && mask().key_bias()[job().first_key + row] == -infinity()) {
      if (warp_in_group() < 2) {
        shared_.key[job_at_.stage()].clear_row(row);
      } else {
        shared_.value[job_at_.stage()].clear_row(row);
      }
      ptx::fence_async();
    }
    ptx::named_sync(1, 128 * Layout::kKeyWarpgroups);
  }

  DEVICE static float2 column_pair(const float* values, int i) {
    return *reinterpret_cast<const float2*>(values + thread_column() + column_of(i));
  }

  DEVICE int first_query(int tile) const { return (job().first_tile + tile) * kBackwardQueries; }

  DEVICE bool needs_care(int tile, bool partial) const {
    const bool cut = Mask<Config>::cuts(first_query(tile), job().first_key + first_row_ + 64);
    return any_lane(shared_.statistics[query_at_.stage()].extreme != 0 || cut) || partial;
  }

  /// Turns products into weights.
  DEVICE void weigh(Scores& x, int tile, bool careful) const {
    const auto& statistics = shared_.statistics[query_at_.stage()];
    if (!careful) {
      const float scale2 = params_.scale * kLog2e;
#pragma unroll
      for (int i = 0; i < Scores::size; i += 2) {
        const float2 lse2 = column_pair(statistics.lse2, i);
        x[i] = ptx::exp2(fmaf(x[i], scale2, -lse2.x));
        x[i + 1] = ptx::exp2(fmaf(x[i + 1], scale2, -lse2.y));
      }
      return;
    }

    // Round each score as the forward's careful step did, and subtract the two halves of lse one after the other.
    mask().template apply<true>(x, params_.scale, first_query(tile), job().first_key + first_row_of_warp());
#pragma unroll
    for (int i = 0; i < Scores::size; i += 2) {
      const float2 lse = column_pair(statistics.lse, i);
      const float2 residual2 = column_pair(statistics.residual2, i);
      x[i] = ptx::exp2(fmaf(x[i] - lse.x, kLog2e, -residual2.x));
      x[i + 1] = ptx::exp2(fmaf(x[i + 1] - lse.y, kLog2e, -residual2.y));
    }
  }

  DEVICE void accumulate(int tiles, GradKey& grad_key, GradValue& grad_value) {
    query_at_.keep_uniform();
    scores_at_.keep_uniform();
    const bool partial = any_lane(job().partial != 0);
    if (Config::key_mask && partial) clear_hidden_keys();
    ResidentRows<kElement, typename Layout::KeyTileData, Config::keys_in_registers> keys(shared_.key[job_at_.stage()],
                                                                                         first_row_);
    ResidentRows<kElement, typename Layout::ValueTile, Config::values_in_registers> values(
        shared_.value[job_at_.stage()], first_row_);

    Scores scores, grad_weights;
    Packed weights, grad_scores;

    const auto start_grad_weights = [&] {
      values.start_product(grad_weights, shared_.grad_output[query_at_.stage()]);
      ptx::wgmma_commit();
    };
    const auto start_scores = [&] {
      shared_.query_ring.wait_full(query_at_);
      ptx::wgmma_fence();
      keys.start_product(scores, shared_.query[query_at_.stage()]);
      ptx::wgmma_commit();
      if constexpr (kEarlyGradWeights) start_grad_weights();
    };
    const auto weigh_scores = [&](int tile, bool careful) {
      pin(scores);
      weigh(scores, tile, careful);
      pin(scores);
    };
    // Leaves the operands of start_sums in `weights` and `grad_scores`.
    const auto differentiate = [&] {
      const float* delta = shared_.statistics[query_at_.stage()].delta;
      if constexpr (SumsValues || kLean) weights.round_from(scores);
      if constexpr (kLean) {
        pin(weights);
        if constexpr (SumsValues) {
          pin(grad_value);
        } else {
          ptx::scheduling_fence();
        }
        ptx::wgmma_fence();
        start_grad_weights();
        if constexpr (SumsValues) {
          start_adding(grad_value, weights, shared_.grad_output[query_at_.stage()]);
          ptx::wgmma_commit();
        }
        ptx::wgmma_wait<SumsValues ? 1 : 0>();
      }
      if constexpr (SumsKeys) {
        pin(grad_weights);
#pragma unroll
        for (int i = 0; i < Scores::size; i += 2) {
          const float2 d = column_pair(delta, i);
          grad_weights[i] = (grad_weights[i] - d.x) * (kLean ? weights.widened(i) : scores[i]);
          grad_weights[i + 1] = (grad_weights[i + 1] - d.y) * (kLean ? weights.widened(i + 1) : scores[i + 1]);
        }
        if constexpr (kLean && SumsValues) {
          pin(grad_weights);
          ptx::wgmma_wait<0>();
          ptx::scheduling_fence();
          pin(grad_value, weights, grad_weights);
        }
        grad_scores.round_from(grad_weights);
      }
      query_at_.advance();
    };
    const auto pin_sums = [&] {
      if constexpr (SumsValues && !kLean) pin(grad_value, weights);
      if constexpr (SumsKeys) pin(grad_key, grad_scores);
    };
    const auto start_sums = [&] {
      pin_sums();
      ptx::wgmma_fence();
      if constexpr (SumsValues && !kLean) start_adding(grad_value, weights, shared_.grad_output[previous().stage()]);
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
      if constexpr (Config::lean) {
        ptx::scheduling_fence();
        pin(scores);
      }
    };

    start_scores();
    ptx::wgmma_wait<int(kEarlyGradWeights)>();
    weigh_scores(0, needs_care(0, partial));
    ptx::wgmma_wait<0>();
    differentiate();

    // Each later tile's exponentials run beside the sums of the tile before.
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      start_scores();
      start_sums();
      const bool careful = needs_care(tile, partial);
      publish();
      ptx::wgmma_wait<int(kEarlyGradWeights) + 1>();
      weigh_scores(tile, careful);
      finish_sums();
      differentiate();
    }
    start_sums();
    publish();
    finish_sums();
  }

  template <int Width, int Columns>
  DEVICE void deliver(const Fragment<Columns>& gradient, const BackwardJob& done, const View& view, float* sums) const {
    if (done.sum_slot < 0) {
      store_fragment<kElement, Width, Config::aligned_gradients>(
          gradient, view, {done.batch, done.head, done.first_key + first_row_of_warp(), params_.sizes.keys});
    } else if (done.tiles > 0) {
      const i64 slab = (i64(done.sum_slot) * Layout::kKeys + first_row_of_warp()) / 16;
      auto& blocks = reinterpret_cast<SumSlab<Columns>*>(sums)[slab].block;
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j) ptx::add_global(&blocks[j][lane()], gradient.block(j));
    }
  }

  const BackwardParams& params_;
  Shared& shared_;
  int first_row_;
  Cursor<Layout::kJobStages> job_at_;
  Cursor<Layout::kQueryStages> query_at_;
  Cursor<Layout::kScoreStages> scores_at_;
};

}  // namespace anyattn::kernels::hopper
