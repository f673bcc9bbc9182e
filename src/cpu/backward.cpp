// The backward pass. For each pair of tiles, with a row for each key and a column for each query:
//   P = exp(K Q^T - lse)      dS = P * (V dO^T - delta)
//   dV += P dO                dK += dS Q                     dQ^T += K^T dS
// The scale is applied to dK and dQ as they are stored.
#include <array>
#include <cmath>
#include <limits>

#include "cpu/passes.hpp"
#include "cpu/schedule.hpp"
#include "cpu/visibility.hpp"

namespace anyattn::cpu {
namespace {

// Where a query does not see a key, dS is 0, but 0 * NaN would still spoil dQ or dK. A NaN that is seen reaches them
// through the scores.
constexpr Packing kFiniteLeftOverTokens{.sum_over_tokens = true, .transposed = true, .finite = true};
constexpr Packing kFiniteRightOverTokens{.sum_over_tokens = true, .transposed = false, .finite = true};

/// The float32 sums of one tile's gradients: dQ^T for queries, and dK followed by dV for keys.
Shape query_sums(const Tiling& tiling) { return Tiling::dense(tiling.head_size, tiling.kernels.query_tile); }
Shape key_sums(const Tiling& tiling) { return Tiling::dense(tiling.kernels.key_tile, tiling.head_size); }
Shape value_sums(const Tiling& tiling) { return Tiling::dense(tiling.kernels.key_tile, tiling.value_size); }

struct PackedQueries {
  Matrix query_over_channels, query_over_tokens;
  Matrix gradient_over_channels, gradient_over_tokens;  // of the output
  RowTerms terms;
};

struct Scratch {
  Scratch(const Tiling& tiling, int chunk, Workspace& workspace) {
    const int keys = tiling.kernels.key_tile;
    const int lanes = tiling.kernels.query_tile;
    const auto take = [&](Packing packing, int tokens, int channels) {
      return tiling.operand(packing, tokens, channels).take(workspace);
    };
    key_over_channels = take(kLeftOverChannels, keys, tiling.head_size);
    key_over_tokens = take(kLeftOverTokens, keys, tiling.head_size);
    value_over_channels = take(kLeftOverChannels, keys, tiling.value_size);
    output = take(kRightOverChannels, lanes, tiling.value_size);
    scores = tiling.scores().take(workspace);
    gradients = tiling.scores().take(workspace);
    if (tiling.kernels.values_per_word > 1) spare = take(kRightOverTokens, keys, lanes);
    if (tiling.problem.softcap != 0) slopes = tiling.scores().take(workspace).data;
    grad_query = workspace.take<float>(chunk * query_sums(tiling).words());
    for (int i = 0; i < chunk; ++i) {
      queries[i] = {take(kRightOverChannels, lanes, tiling.head_size),
                    take(kRightOverTokens, lanes, tiling.head_size),
                    take(kRightOverChannels, lanes, tiling.value_size),
                    take(kRightOverTokens, lanes, tiling.value_size),
                    {workspace.take<float>(lanes), workspace.take<float>(lanes), workspace.take<float>(lanes)}};
    }
  }

  Matrix key_over_channels{}, key_over_tokens{}, value_over_channels{}, output{};
  Matrix scores{}, gradients{}, spare{};
  float* slopes = nullptr;
  float* grad_query = nullptr;
  std::array<PackedQueries, Tiling::kMaxChunk> queries{};
};

/// The sums of one side that several items add to, by unit, tile and copy.
struct SharedSums {
  SharedSums(int64_t units, int64_t tiles, int64_t copies, int64_t words, Workspace& workspace)
      : count(copies > 0 ? units * tiles : 0),
        tiles(tiles),
        copies(copies),
        words(words),
        data(workspace.take<float>(count * copies * words)) {}

  float* at(int64_t unit, int64_t tile, int64_t copy) const {
    return data + ((unit * tiles + tile) * copies + copy) * words;
  }
  void clear(int64_t index) const { std::fill_n(data + index * copies * words, copies * words, 0.0F); }
  /// Adds a tile's copies into the first.
  float* total(int64_t index) const {
    float* first = data + index * copies * words;
    for (int64_t copy = 1; copy < copies; ++copy) {
      for (int64_t i = 0; i < words; ++i) first[i] += first[copy * words + i];
    }
    return first;
  }

  int64_t count, tiles, copies, words;
  float* data;
};

class Backward {
 public:
  Backward(const Tiling& tiling, const BackwardTensors& tensors, const BackwardSplit& split, int chunk, int threads,
           Workspace& workspace)
      : tiling_(tiling),
        problem_(tiling.problem),
        kernels_(tiling.kernels),
        tensors_(tensors),
        split_(split),
        chunk_(chunk),
        workers_(std::min<int64_t>(split.units * split.items, threads)),
        scratch_(tiling, chunk, workers_, workspace),
        queries_(split.units, tiling.query_tiles, split.queries().copies, query_sums(tiling).words(), workspace),
        keys_(split.units, tiling.key_tiles, split.keys().copies, key_sums(tiling).words() + value_sums(tiling).words(),
              workspace),
        own_key_words_(keys_.copies > 0 ? 0 : ceil_div(tiling.key_tiles, split.keys().parts) * keys_.words),
        own_keys_(workspace.take<float>(workers_ * own_key_words_)) {}

  void run(const Executor& executor) const {
    const int64_t shared_tiles = queries_.count + keys_.count;
    executor.for_each(shared_tiles, [&](int64_t index, int) {
      return index < queries_.count ? queries_.clear(index) : keys_.clear(index - queries_.count);
    });
    for (int64_t round = 0; round < split_.rounds; ++round) {
      executor.for_each(split_.units * split_.items, [&](int64_t item, int worker) { run_item(item, round, worker); });
    }
    executor.for_each(shared_tiles, [&](int64_t index, int) { store_shared(index); });
  }

 private:
  /// What one item works on.
  struct Item {
    int64_t unit;  // counted from the split's first
    BackwardSplit::Part queries, keys;
    float* own_keys;
  };

  void run_item(int64_t index, int64_t round, int worker) const {
    const KernelScope scope(kernels_);
    const Scratch scratch = scratch_.of(worker);
    const Item item{index / split_.items, split_.query_part(index % split_.items, round),
                    split_.key_part(index % split_.items, round), own_keys_ + worker * own_key_words_};
    std::fill_n(item.own_keys, own_key_words_, 0.0F);

    const int64_t tiles = ceil_div(tiling_.query_tiles - item.queries.index, split_.queries().parts);
    const int64_t chunks = ceil_div(tiles, chunk_);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t first = chunk * tiles / chunks;
      run_chunk(item, first, int((chunk + 1) * tiles / chunks - first), scratch);
    }

    if (keys_.copies > 0) return;
    for (int64_t tile = item.keys.index; tile < tiling_.key_tiles; tile += split_.keys().parts) {
      store_keys(item.unit, tile, key_sums_of(item, tile));
    }
  }

  float* key_sums_of(const Item& item, int64_t tile) const {
    if (keys_.copies > 0) return keys_.at(item.unit, tile, item.keys.copy);
    return item.own_keys + tile / split_.keys().parts * keys_.words;
  }

  /// Runs `count` of the item's query tiles, from its `first`, against all of its keys.
  void run_chunk(const Item& item, int64_t first, int count, const Scratch& scratch) const {
    const auto tile_index = [&](int i) { return item.queries.index + (first + i) * split_.queries().parts; };
    const bool own_queries = queries_.copies == 0;
    std::array<Tile, Tiling::kMaxChunk> queries{};
    std::array<float*, Tiling::kMaxChunk> grad_query{};
    for (int i = 0; i < count; ++i) {
      queries[i] = tiling_.query_tile(split_.first_unit + item.unit, tile_index(i));
      pack_queries(queries[i], scratch.queries[i], scratch.output);
      grad_query[i] = own_queries ? scratch.grad_query + i * queries_.words
                                  : queries_.at(item.unit, tile_index(i), item.queries.copy);
    }
    if (own_queries) std::fill_n(scratch.grad_query, count * queries_.words, 0.0F);

    for (int64_t tile = item.keys.index; tile < tiling_.key_tiles; tile += split_.keys().parts) {
      const Tile keys = tiling_.key_tile(split_.first_unit + item.unit, tile);
      bool packed = false;
      for (int i = 0; i < count; ++i) {
        const Visibility visibility = find_visibility(problem_, queries[i], keys);
        if (visibility.keys == 0) continue;
        if (!packed) pack_keys(keys, scratch);
        packed = true;
        add_gradients(queries[i], keys, visibility, scratch.queries[i], scratch, grad_query[i],
                      key_sums_of(item, tile));
      }
    }

    if (!own_queries) return;
    for (int i = 0; i < count; ++i) store_queries(item.unit, tile_index(i), grad_query[i]);
  }

  void add_gradients(const Tile& queries, const Tile& keys, Visibility visibility, const PackedQueries& packed,
                     const Scratch& scratch, float* query_tile_sums, float* key_tile_sums) const {
    const int rows = visibility.keys;
    const int lanes = tiling_.lanes(queries);
    const int head_size = tiling_.head_size;
    const int value_size = tiling_.value_size;
    kernels_.multiply(scratch.scores, scratch.key_over_channels, packed.query_over_channels, rows, lanes, head_size,
                      false);
    const Scores scores = make_scores(tiling_, scratch.scores, queries, keys, visibility, scratch.slopes);
    kernels_.multiply(scratch.gradients, scratch.value_over_channels, packed.gradient_over_channels, rows, lanes,
                      value_size, false);
    const Matrix as_right =
        kernels_.softmax_gradient(scores, scratch.gradients, packed.terms, scratch.slopes, scratch.spare);
    kernels_.multiply(grad_value(key_tile_sums), scratch.scores, packed.gradient_over_tokens, rows, value_size,
                      queries.count, true);
    kernels_.multiply(grad_key(key_tile_sums), scratch.gradients, packed.query_over_tokens, rows, head_size,
                      queries.count, true);
    kernels_.multiply(grad_query(query_tile_sums), scratch.key_over_tokens, as_right, head_size, lanes, rows, true);
  }

  void pack_keys(const Tile& keys, const Scratch& scratch) const {
    kernels_.pack(block_of(problem_.key, keys), kLeftOverChannels, scratch.key_over_channels);
    kernels_.pack(block_of(problem_.key, keys), kFiniteLeftOverTokens, scratch.key_over_tokens);
    kernels_.pack(block_of(problem_.value, keys), kLeftOverChannels, scratch.value_over_channels);
  }

  void pack_queries(const Tile& queries, const PackedQueries& packed, Matrix output) const {
    kernels_.pack(block_of(problem_.query, queries), kFiniteRightOverTokens, packed.query_over_tokens);
    kernels_.pack(block_of(problem_.query, queries), kRightOverChannels, packed.query_over_channels);
    kernels_.pack(block_of(tensors_.grad_output, queries), kRightOverTokens, packed.gradient_over_tokens);
    kernels_.pack(block_of(tensors_.grad_output, queries), kRightOverChannels, packed.gradient_over_channels);
    kernels_.pack(block_of(tensors_.output, queries), kRightOverChannels, output);

    constexpr float kInfinity = std::numeric_limits<float>::infinity();
    const RowTerms& terms = packed.terms;
    const int lanes = tiling_.lanes(queries);
    kernels_.column_dots(terms.delta, output, packed.gradient_over_channels, lanes, tiling_.value_size);
    for (int lane = 0; lane < lanes; ++lane) {
      const int64_t row = tiling_.first_row(queries) + lane;
      if (lane >= queries.count || tensors_.lse[row] == -kInfinity) {
        terms.lse[lane] = kInfinity;  // makes every probability 0
        terms.correction[lane] = terms.delta[lane] = 0;
        continue;
      }
      terms.lse[lane] = tensors_.lse[row];
      terms.correction[lane] = tensors_.lse_residual != nullptr ? std::exp(-tensors_.lse_residual[row]) : 1;
      if (tensors_.grad_lse != nullptr) terms.delta[lane] -= tensors_.grad_lse[row];
    }
  }

  Matrix grad_query(float* sums) const { return {sums, query_sums(tiling_).stride}; }
  Matrix grad_key(float* sums) const { return {sums, key_sums(tiling_).stride}; }
  Matrix grad_value(float* sums) const { return {sums + key_sums(tiling_).words(), value_sums(tiling_).stride}; }

  void store_queries(int64_t unit, int64_t tile, float* sums) const {
    const Tile queries = tiling_.query_tile(split_.first_unit + unit, tile);
    kernels_.store(grad_query(sums), true, problem_.scale, block_of(tensors_.grad_query, queries));
  }

  void store_keys(int64_t unit, int64_t tile, float* sums) const {
    const Tile keys = tiling_.key_tile(split_.first_unit + unit, tile);
    kernels_.store(grad_key(sums), false, problem_.scale, block_of(tensors_.grad_key, keys));
    kernels_.store(grad_value(sums), false, 1, block_of(tensors_.grad_value, keys));
  }

  void store_shared(int64_t index) const {
    const FloatMode mode;
    if (index < queries_.count)
      return store_queries(index / queries_.tiles, index % queries_.tiles, queries_.total(index));
    index -= queries_.count;
    store_keys(index / keys_.tiles, index % keys_.tiles, keys_.total(index));
  }

  const Tiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  const BackwardTensors& tensors_;
  BackwardSplit split_;
  int chunk_;
  int64_t workers_;
  PerThread<Scratch> scratch_;
  SharedSums queries_, keys_;
  int64_t own_key_words_;  // where an item has its keys to itself, their sums are its thread's
  float* own_keys_;
};

}  // namespace

size_t run_pass(const Tiling& tiling, const BackwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only) {
  const BackwardSchedule schedule = schedule_backward(tiling, executor.threads());
  size_t bytes = 0;
  for (const BackwardSplit& split : {schedule.whole, schedule.rest}) {
    Workspace reused = workspace;
    const Backward backward(tiling, tensors, split, schedule.chunk, executor.threads(), reused);
    if (!measure_only) backward.run(executor);
    bytes = std::max(bytes, reused.bytes());
  }
  return bytes;
}

}  // namespace anyattn::cpu
