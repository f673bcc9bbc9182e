// Where the backward finds the factors of K Q^T, and each step's statistics, in each precision. `count` numbers a
// block's steps.
#pragma once

#include "attention/hopper/backward_layout.cuh"

namespace anyattn::kernels::hopper {

/// The tiles that the other products read too. The statistics come with dO.
template <class Config>
struct ExactFactors {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  using Work = BackwardWork<Config>;

  /// What `load_with_keys` and `load_with_grad_output` add to their barriers' bytes.
  static constexpr int kBytesWithKeys = 0, kBytesWithGradOutput = sizeof(RowStatistics);

  /// Whether a step reads its lse and delta into registers before it waits for the products that they meet.
  static constexpr bool kHoldsStatistics = false;

  DEVICE static void init(Shared& /*shared*/) {}
  DEVICE static void load_with_keys(const auto&... /*arguments*/) {}
  DEVICE static void load_ahead(const auto&... /*arguments*/) {}
  DEVICE static void load_with_grad_output(const TmaBackwardParams& params, Shared& shared, const Work& work, int query,
                                           u32 count, ptx::Barrier& full) {
    ptx::load_bulk(statistics(shared, count), work.statistics(query, params), full);
  }

  DEVICE static auto& keys(Shared& shared, u32 work_stage) { return shared.key[work_stage]; }
  DEVICE static auto& queries(Shared& shared, u32 count) { return shared.query[count % Layout::kQueryStages]; }
  DEVICE static auto& statistics(Shared& shared, u32 count) {
    return shared.statistics[count % Layout::kStatisticsStages];
  }
  DEVICE static const float* key_scales(Shared& /*shared*/, u32 /*work_stage*/) { return nullptr; }
  DEVICE static const float* query_scales(Shared& /*shared*/, u32 /*count*/) { return nullptr; }

  DEVICE static void wait(Shared& shared, u32 count) {
    if constexpr (Layout::kGradOutputRing) shared.grad_output_ring.wait_full({count});
    shared.query_ring.wait_full({count});
  }
  /// For the step's Q and dO.
  DEVICE static void wait_for_rest(Shared& /*shared*/, u32 /*count*/) {}
  /// Once the step has its dS.
  DEVICE static void release(Shared& shared, u32 count) {
    if constexpr (Layout::kGradOutputRing) shared.grad_output_ring.release({count});
  }
};

/// Further tiles, of bytes. The queries' come ahead of Q and dO, with the statistics and in a ring of their own, as too
/// few stages of the others would fit to hold those for a step longer.
template <class Config>
struct QuantisedFactors {
  using Layout = BackwardLayout<Config>;
  using Shared = typename Layout::Shared;
  using Work = BackwardWork<Config>;

  static constexpr int kBytesWithKeys = Layout::KeyFactor::bytes + Layout::kKeys * sizeof(float);
  static constexpr int kBytesWithGradOutput = 0;
  static constexpr bool kHoldsStatistics = Config::one_score_tile && !Layout::kSplitRoles;

  DEVICE static void init(Shared& shared) { shared.factor_ring.init(1, 4 * Layout::kKeyWarpgroups); }
  DEVICE static void load_with_keys(const TmaBackwardParams& params, Shared& shared, const Work& work, u32 work_stage,
                                    ptx::Barrier& full) {
    keys(shared, work_stage).load(params.key_bytes_map, full, work.batch, work.key_head(params), work.first_key);
    ptx::load_bulk(key_scales(shared, work_stage), work.key_scales(params), full);
  }
  DEVICE static void load_ahead(const TmaBackwardParams& params, Shared& shared, const Work& work, int query,
                                u32 count) {
    shared.factor_ring.wait_empty({count});
    ptx::Barrier& full = shared.factor_ring.expect(
        {count}, Layout::QueryFactor::bytes + sizeof(shared.query_scales[0]) + sizeof(RowStatistics));
    queries(shared, count).load(params.query_bytes_map, full, work.batch, work.head, query);
    ptx::load_bulk(query_scales(shared, count), work.query_scales(query, params), full);
    ptx::load_bulk(statistics(shared, count), work.statistics(query, params), full);
  }
  DEVICE static void load_with_grad_output(const auto&... /*arguments*/) {}

  DEVICE static auto& keys(Shared& shared, u32 work_stage) { return shared.key_bytes[work_stage]; }
  DEVICE static auto& queries(Shared& shared, u32 count) { return shared.query_bytes[count % Layout::kFactorStages]; }
  DEVICE static auto& statistics(Shared& shared, u32 count) { return shared.statistics[count % Layout::kFactorStages]; }
  DEVICE static auto& key_scales(Shared& shared, u32 work_stage) { return shared.key_scales[work_stage]; }
  DEVICE static auto& query_scales(Shared& shared, u32 count) {
    return shared.query_scales[count % Layout::kFactorStages];
  }

  DEVICE static void wait(Shared& shared, u32 count) { shared.factor_ring.wait_full({count}); }
  DEVICE static void wait_for_rest(Shared& shared, u32 count) { shared.query_ring.wait_full({count}); }
  DEVICE static void release(Shared& shared, u32 count) { shared.factor_ring.release({count}); }
};

template <class Config>
using BackwardFactors = Either<Config::int8, QuantisedFactors<Config>, ExactFactors<Config>>;

}  // namespace anyattn::kernels::hopper
