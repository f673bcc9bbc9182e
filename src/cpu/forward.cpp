// The forward pass. For each pair of tiles, with a column for each query:
//   scores = K Q^T      weights = softmax_step(scores)      output^T += V^T weights
#include <array>
#include <cmath>
#include <limits>

#include "cpu/passes.hpp"
#include "cpu/schedule.hpp"
#include "cpu/visibility.hpp"

namespace anyattn::cpu {
namespace {

/// A SoftmaxState is stored as its output's rows, then the maximum and the sum.
int64_t state_words(const Tiling& tiling) {
  return (round_up(tiling.value_size, kPadding) + 2) * tiling.kernels.query_tile;
}

SoftmaxState state_at(const Tiling& tiling, float* states, int64_t index) {
  const int64_t lanes = tiling.kernels.query_tile;
  float* start = states + index * state_words(tiling);
  float* end = start + state_words(tiling);
  return {end - 2 * lanes, end - lanes, {start, lanes}, tiling.value_size};
}

struct Scratch {
  Scratch(const Tiling& tiling, int chunk, Workspace& workspace)
      : keys(tiling.operand(kLeftOverChannels, tiling.kernels.key_tile, tiling.head_size).take(workspace)),
        values(tiling.operand(kLeftOverTokens, tiling.kernels.key_tile, tiling.value_size).take(workspace)),
        scores(tiling.scores().take(workspace)),
        states(workspace.take<float>(chunk * state_words(tiling))) {
    for (int i = 0; i < chunk; ++i) {
      queries[i] = tiling.operand(kRightOverChannels, tiling.kernels.query_tile, tiling.head_size).take(workspace);
    }
  }

  Matrix keys, values, scores;
  float* states;
  std::array<Matrix, Tiling::kMaxChunk> queries{};
};

class Forward {
 public:
  Forward(const Tiling& tiling, const ForwardTensors& tensors, int threads, Workspace& workspace)
      : tiling_(tiling),
        problem_(tiling.problem),
        kernels_(tiling.kernels),
        tensors_(tensors),
        schedule_(schedule_forward(tiling, threads)),
        items_(tiling.units * schedule_.chunks * schedule_.key_parts),
        scratch_(tiling, schedule_.chunk, std::min<int64_t>(items_, threads), workspace) {
    if (schedule_.key_parts > 1) {
      partial_states_ =
          workspace.take<float>(tiling.units * tiling.query_tiles * schedule_.key_parts * state_words(tiling));
    }
  }

  void run(const Executor& executor) const {
    // Last chunk first: under a causal band it has the most work.
    executor.for_each(items_, [&](int64_t item, int worker) { run_item(items_ - 1 - item, scratch_.of(worker)); });
    if (partial_states_ == nullptr) return;
    executor.for_each(tiling_.units * tiling_.query_tiles, [&](int64_t tile, int) { merge_parts(tile); });
  }

 private:
  void run_item(int64_t item, const Scratch& scratch) const {
    const KernelScope scope(kernels_);
    const int64_t part = item % schedule_.key_parts;
    const int64_t chunk = item / schedule_.key_parts % schedule_.chunks;
    const int64_t unit = item / schedule_.key_parts / schedule_.chunks;
    const int64_t first = chunk * tiling_.query_tiles / schedule_.chunks;
    const int count = int((chunk + 1) * tiling_.query_tiles / schedule_.chunks - first);

    std::array<Tile, Tiling::kMaxChunk> queries{};
    std::array<SoftmaxState, Tiling::kMaxChunk> states{};
    for (int i = 0; i < count; ++i) {
      queries[i] = tiling_.query_tile(unit, first + i);
      kernels_.pack(block_of(problem_.query, queries[i]), kRightOverChannels, scratch.queries[i]);
      states[i] = partial_states_ != nullptr ? partial_state(unit * tiling_.query_tiles + first + i, part)
                                             : state_at(tiling_, scratch.states, i);
      std::fill_n(states[i].output.data, state_words(tiling_), 0.0F);
      std::fill_n(states[i].maximum, kernels_.query_tile, std::numeric_limits<float>::lowest());
    }

    for (int64_t index = part; index < tiling_.key_tiles; index += schedule_.key_parts) {
      const Tile keys = tiling_.key_tile(unit, index);
      bool packed = false;
      for (int i = 0; i < count; ++i) {
        const Visibility visibility = find_visibility(problem_, queries[i], keys);
        if (visibility.keys == 0) continue;
        if (!packed) {
          kernels_.pack(block_of(problem_.key, keys), kLeftOverChannels, scratch.keys);
          kernels_.pack(block_of(problem_.value, keys), kLeftOverTokens, scratch.values);
          packed = true;
        }
        const int lanes = tiling_.lanes(queries[i]);
        kernels_.multiply(scratch.scores, scratch.keys, scratch.queries[i], visibility.keys, lanes, tiling_.head_size,
                          false);
        kernels_.softmax_step(make_scores(tiling_, scratch.scores, queries[i], keys, visibility, nullptr), states[i]);
        kernels_.multiply(states[i].output, scratch.values, scratch.scores, tiling_.value_size, lanes, visibility.keys,
                          true);
      }
    }

    if (partial_states_ != nullptr) return;
    for (int i = 0; i < count; ++i) finish(queries[i], states[i]);
  }

  SoftmaxState partial_state(int64_t tile, int64_t part) const {
    return state_at(tiling_, partial_states_, tile * schedule_.key_parts + part);
  }

  void merge_parts(int64_t tile) const {
    const FloatMode mode;
    const Tile queries = tiling_.query_tile(tile / tiling_.query_tiles, tile % tiling_.query_tiles);
    const SoftmaxState total = partial_state(tile, 0);
    for (int64_t part = 1; part < schedule_.key_parts; ++part) {
      const SoftmaxState other = partial_state(tile, part);
      for (int lane = 0; lane < queries.count; ++lane) {
        const float maximum = std::max(total.maximum[lane], other.maximum[lane]);
        const float kept = std::exp(total.maximum[lane] - maximum);
        const float added = std::exp(other.maximum[lane] - maximum);
        total.maximum[lane] = maximum;
        total.sum[lane] = total.sum[lane] * kept + other.sum[lane] * added;
        for (int channel = 0; channel < total.channels; ++channel) {
          const int64_t place = channel * total.output.stride + lane;
          total.output.data[place] = total.output.data[place] * kept + other.output.data[place] * added;
        }
      }
    }
    finish(queries, total);
  }

  void finish(const Tile& queries, const SoftmaxState& state) const {
    kernels_.divide_columns(state.output, state.channels, queries.count, state.sum);
    kernels_.store(state.output, true, 1, block_of(tensors_.output, queries));
    if (tensors_.lse == nullptr && tensors_.lse_residual == nullptr) return;
    const int64_t first_row = tiling_.first_row(queries);
    for (int lane = 0; lane < queries.count; ++lane) {
      float lse = -std::numeric_limits<float>::infinity();
      float residual = 0;
      if (state.sum[lane] != 0) {
        const double maximum = state.maximum[lane];
        const double logarithm = std::log(double{state.sum[lane]});
        lse = float(maximum + logarithm);
        residual = float(maximum - lse + logarithm);
      }
      if (tensors_.lse != nullptr) tensors_.lse[first_row + lane] = lse;
      if (tensors_.lse_residual != nullptr) tensors_.lse_residual[first_row + lane] = residual;
    }
  }

  const Tiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  const ForwardTensors& tensors_;
  ForwardSchedule schedule_;
  int64_t items_;
  PerThread<Scratch> scratch_;
  float* partial_states_ = nullptr;  // one for each query tile and key part, if the keys are split
};

}  // namespace

size_t run_pass(const Tiling& tiling, const ForwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only) {
  const Forward forward(tiling, tensors, executor.threads(), workspace);
  if (!measure_only) forward.run(executor);
  return workspace.bytes();
}

}  // namespace anyattn::cpu
