// The forward pass. For each pair of tiles, with a column for each query:
//   scores = K Q^T      weights = online_softmax(scores)      output^T += V^T weights
#include <array>
#include <cmath>
#include <limits>

#include "cpu/attention/centres.hpp"
#include "cpu/attention/passes.hpp"
#include "cpu/attention/products.hpp"
#include "cpu/attention/schedule.hpp"
#include "cpu/attention/sweep.hpp"

namespace anyattn::cpu {
namespace {

/// A SoftmaxState is stored as its output's rows, then the rounded sum, the shift, the maximum and the sum.
int64_t state_words(const CpuTiling& tiling) {
  return (round_up(tiling.value_size, kPadding) + 4) * tiling.tile_queries;
}

float* shifts_of(const CpuTiling& tiling, const SoftmaxState& state) { return state.maximum - tiling.tile_queries; }

struct Scratch {
  Scratch(const CpuTiling& tiling, int slots, Workspace& workspace)
      : keys(Product::of_scores(tiling).key_shape().take(workspace)),
        values(tiling.operand(kLeftOverTokens, tiling.tile_keys, tiling.value_size).take(workspace)),
        scores(tiling.scores().take(workspace)),
        dropout(tiling.dropout().take(workspace)),
        states(workspace.take<float>(slots * state_words(tiling))) {
    for (int i = 0; i < slots; ++i) queries[i] = Product::of_scores(tiling).query_shape().take(workspace);
  }

  Matrix keys, values, scores, dropout;
  float* states;
  std::array<Matrix, CpuTiling::kMaxSlots> queries{};
};

class Forward {
 public:
  Forward(const CpuTiling& tiling, const ForwardTensors& tensors, Workspace& workspace)
      : tiling_(tiling),
        problem_(tiling.problem),
        kernels_(tiling.kernels),
        tensors_(tensors),
        schedule_(schedule_forward(tiling)),
        items_(tiling.kv_groups * schedule_.chunks * schedule_.kv_splits),
        scratch_(tiling, schedule_.slots, std::min<int64_t>(items_, tiling.threads), workspace) {
    if (schedule_.kv_splits > 1) {
      partial_states_ =
          workspace.take<float>(tiling.kv_groups * tiling.query_tiles * schedule_.kv_splits * state_words(tiling));
    }
  }

  void run(const Executor& executor) const {
    // Last chunk first: under a causal band it has the most work.
    executor.for_each(items_, [&](int64_t item, int worker) { run_item(items_ - 1 - item, scratch_.of(worker)); });
    if (partial_states_ == nullptr) return;
    executor.for_each(tiling_.kv_groups * tiling_.query_tiles, [&](int64_t tile, int) { combine_splits(tile); });
  }

 private:
  /// What `sweep` does with the tiles of one item.
  struct Steps {
    const Forward& pass;
    const Scratch& scratch;
    int64_t kv_group, split;
    const CpuTiling& tiling = pass.tiling_;
    const Kernels& kernels = pass.kernels_;
    Product product = Product::of_scores(tiling);

    SoftmaxState state_of(int slot, const Tile& queries) const {
      if (pass.partial_states_ == nullptr) return pass.state_at(scratch.states, slot);
      return pass.partial_state(kv_group * tiling.query_tiles + queries.index, split);
    }

    auto query_inputs() const { return std::array{&tiling.problem.query}; }
    const Tensor* query_result() const { return &pass.tensors_.output; }

    void begin(int slot, const Tile& queries) const {
      const SoftmaxState state = state_of(slot, queries);
      std::fill_n(state.output.data, state_words(tiling), 0.0F);
      std::fill_n(state.maximum, tiling.tile_queries, std::numeric_limits<float>::lowest());
      product.pack_queries(tiling.problem.query, queries, scratch.queries[slot], shifts_of(tiling, state));
    }

    void open(const Tile& /*keys*/) const {}
    void close(const Tile& /*keys*/) const {}

    void pack(const Tile& keys) const {
      product.pack_keys(keys, scratch.keys);
      kernels.pack(block_of(tiling.problem.value, keys), kLeftOverTokens, scratch.values);
    }

    void add(int slot, const Tile& queries, const Tile& keys, TileVisibility visibility, Lookahead& lookahead) const {
      const SoftmaxState state = state_of(slot, queries);
      const int lanes = tiling.lanes(queries);
      product.multiply(scratch.scores, scratch.keys, scratch.queries[slot], visibility.keys, lanes, lookahead);
      kernels.online_softmax(make_scores(tiling, scratch.scores, queries, keys, visibility, nullptr, scratch.dropout),
                             state);
      kernels.multiply(state.output, scratch.values, scratch.scores, tiling.value_size, lanes, visibility.keys, true,
                       lookahead);
    }

    void end(int slot, const Tile& queries) const {
      if (pass.partial_states_ == nullptr) pass.finish(queries, state_of(slot, queries));
    }
  };

  void run_item(int64_t item, const Scratch& scratch) const {
    const KernelScope scope(kernels_);
    const int64_t split = item % schedule_.kv_splits;
    const int64_t chunk = item / schedule_.kv_splits % schedule_.chunks;
    const int64_t kv_group = item / schedule_.kv_splits / schedule_.chunks;
    const int64_t first = chunk * tiling_.query_tiles / schedule_.chunks;
    const TileRange queries{first, 1, (chunk + 1) * tiling_.query_tiles / schedule_.chunks - first};
    sweep(tiling_, kv_group, queries, TileRange::part(split, schedule_.kv_splits, tiling_.key_tiles), schedule_.slots,
          Steps{*this, scratch, kv_group, split});
  }

  SoftmaxState state_at(float* states, int64_t index) const {
    const int64_t lanes = tiling_.tile_queries;
    float* start = states + index * state_words(tiling_);
    float* end = start + state_words(tiling_);
    return {
        end - 2 * lanes, end - lanes, sums_rounded_ ? end - 4 * lanes : nullptr, {start, lanes}, tiling_.value_size};
  }

  SoftmaxState partial_state(int64_t tile, int64_t split) const {
    return state_at(partial_states_, tile * schedule_.kv_splits + split);
  }

  void combine_splits(int64_t tile) const {
    const FloatMode mode;
    const Tile queries = tiling_.query_tile(tile / tiling_.query_tiles, tile % tiling_.query_tiles);
    const SoftmaxState total = partial_state(tile, 0);
    for (int64_t split = 1; split < schedule_.kv_splits; ++split) {
      const SoftmaxState other = partial_state(tile, split);
      for (int lane = 0; lane < queries.count; ++lane) {
        const float maximum = std::max(total.maximum[lane], other.maximum[lane]);
        const float kept = std::exp(total.maximum[lane] - maximum);
        const float added = std::exp(other.maximum[lane] - maximum);
        total.maximum[lane] = maximum;
        total.sum[lane] = total.sum[lane] * kept + other.sum[lane] * added;
        if (sums_rounded_) total.rounded_sum[lane] = total.rounded_sum[lane] * kept + other.rounded_sum[lane] * added;
        for (int channel = 0; channel < total.channels; ++channel) {
          const int64_t place = channel * total.output.stride + lane;
          total.output.data[place] = total.output.data[place] * kept + other.output.data[place] * added;
        }
      }
    }
    finish(queries, total);
  }

  /// The output is divided by the sum of the exact weights. Its residual restores the mean under the rounded weights
  /// that the product took, in which an offset that the values share keeps all its digits.
  void store_residual(const Tile& queries, const SoftmaxState& state) const {
    const Residual residual = tiling_.residual_of(tensors_.output_residual, queries);
    if (tiling_.key_tiles <= 1) {  // the backward does without the output; see rows.hpp
      std::fill_n(residual.data, queries.count * residual.pitch, kNoResidual);
      return;
    }
    std::array<float, kMaxTile> factors;
    for (int lane = 0; lane < tiling_.lanes(queries); ++lane) {
      factors[lane] = sums_rounded_ && state.rounded_sum[lane] > 0 ? state.sum[lane] / state.rounded_sum[lane] : 1;
    }
    kernels_.store_residual(state.output, factors.data(), block_of(tensors_.output, queries), residual);
  }

  void finish(const Tile& queries, const SoftmaxState& state) const {
    kernels_.divide_columns(state.output, state.channels, queries.count, state.sum);
    kernels_.store(state.output, true, 1, block_of(tensors_.output, queries));
    if (tensors_.output_residual != nullptr) store_residual(queries, state);
    if (tensors_.lse == nullptr && tensors_.lse_residual == nullptr) return;
    const bool shifted = Product::of_scores(tiling_).in_8_bits();
    const int64_t first_row = tiling_.first_row(queries);
    for (int lane = 0; lane < queries.count; ++lane) {
      SplitLse lse{-std::numeric_limits<float>::infinity(), 0};
      if (state.sum[lane] != 0) {
        lse = SplitLse::of_sum(state.maximum[lane], std::log(double{state.sum[lane]}));
        if (shifted) lse = lse.shifted(problem_.scale * shifts_of(tiling_, state)[lane]);
      }
      if (tensors_.lse != nullptr) tensors_.lse[first_row + lane] = lse.value;
      if (tensors_.lse_residual != nullptr) tensors_.lse_residual[first_row + lane] = lse.residual;
    }
  }

  const CpuTiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  const ForwardTensors& tensors_;
  bool sums_rounded_ = tensors_.output_residual != nullptr && kernels_.values_per_word > 1 && tiling_.key_tiles > 1 &&
                       problem_.dropout == 0;
  ForwardSchedule schedule_;
  int64_t items_;
  PerThread<Scratch> scratch_;
  float* partial_states_ = nullptr;  // one for each query tile and KV split, if the keys are split
};

}  // namespace

size_t run_pass(CpuTiling tiling, const ForwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only) {
  if (Product::of_scores(tiling).in_8_bits()) {
    tiling.key_centres = find_centres(tiling, tiling.problem.key, Averaged::sample, executor, workspace, measure_only);
  }
  const Forward forward(tiling, tensors, workspace);
  if (!measure_only) forward.run(executor);
  return workspace.bytes();
}

}  // namespace anyattn::cpu
