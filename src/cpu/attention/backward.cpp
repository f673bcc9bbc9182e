// The backward pass. For each pair of tiles, with a row for each key and a column for each query:
//   P = exp(K Q^T - lse)      dS = P * (V dO^T - delta)
//   dV += P dO                dK += dS Q                     dQ^T += K^T dS
// The scale is applied to dK and dQ as they are stored. Dropout's factors multiply V dO^T, and the P of dV.
//
// A row of dS sums to its grad_lse. So where the keys have a centre, dQ = dS (K - centre) + grad_lse centre, and the
// rounding errors of dS and delta meet only the centred keys. Under a soft cap, and for merged results, the row's sum
// is not known, and is taken before dS is rounded.
#include <array>
#include <cmath>

#include "cpu/attention/centres.hpp"
#include "cpu/attention/passes.hpp"
#include "cpu/attention/products.hpp"
#include "cpu/attention/rows.hpp"
#include "cpu/attention/schedule.hpp"
#include "cpu/attention/sweep.hpp"

namespace anyattn::cpu {
namespace {

// Where a query does not see a key, dS is 0, but 0 * NaN would still spoil dQ or dK. A NaN that is seen reaches them
// through the scores.
constexpr OperandForm kFiniteLeftOverTokens{.sum_over_tokens = true, .transposed = true, .finite = true};
constexpr OperandForm kFiniteRightOverTokens{.sum_over_tokens = true, .transposed = false, .finite = true};

/// The float32 sums of one tile's gradients: dQ^T and any row sums for queries, and dK followed by dV for keys.
Shape query_sums(const CpuTiling& tiling) {
  const Shape shape = CpuTiling::dense(tiling.head_size, tiling.tile_queries);
  return {shape.rows + (tiling.sums_rows ? kRowSums : 0), shape.stride};
}
Shape key_sums(const CpuTiling& tiling) { return CpuTiling::dense(tiling.tile_keys, tiling.head_size); }
Shape value_sums(const CpuTiling& tiling) { return CpuTiling::dense(tiling.tile_keys, tiling.value_size); }

struct PackedQueries {
  Matrix query_over_tokens;
  Matrix gradient_over_tokens;  // of the output
  Rows rows;
};

struct Scratch {
  Scratch(const CpuTiling& tiling, int slots, Workspace& workspace) {
    const int keys = tiling.tile_keys;
    const int lanes = tiling.tile_queries;
    const auto take = [&](OperandForm form, int tokens, int channels) {
      return tiling.operand(form, tokens, channels).take(workspace);
    };
    key_over_channels = Product::of_scores(tiling).key_shape().take(workspace);
    key_over_tokens = take(kLeftOverTokens, keys, tiling.head_size);
    value_over_channels = Product::of_gradients(tiling).key_shape().take(workspace);
    const Matrix rows_spare = Rows::spare_shape(tiling).take(workspace);
    scores = tiling.scores().take(workspace);
    gradients = tiling.scores().take(workspace);
    dropout = tiling.dropout().take(workspace);
    if (tiling.kernels.values_per_word > 1) spare = take(kRightOverTokens, keys, lanes);
    if (tiling.problem.softcap != 0) slopes = tiling.scores().take(workspace).data;
    grad_query = workspace.take<float>(slots * query_sums(tiling).words());
    for (int i = 0; i < slots; ++i) {
      queries[i] = {take(kRightOverTokens, lanes, tiling.head_size), take(kRightOverTokens, lanes, tiling.value_size),
                    Rows(tiling, rows_spare, workspace)};
    }
  }

  Matrix key_over_channels{}, key_over_tokens{}, value_over_channels{};
  Matrix scores{}, gradients{}, dropout{}, spare{};
  float* slopes = nullptr;
  float* grad_query = nullptr;
  std::array<PackedQueries, CpuTiling::kMaxSlots> queries{};
};

/// The sums of one side that several items add to, by KV group, tile and copy.
struct SharedSums {
  SharedSums(int64_t kv_groups, int64_t tiles, int64_t copies, int64_t words, Workspace& workspace)
      : count(copies > 0 ? kv_groups * tiles : 0),
        tiles(tiles),
        copies(copies),
        words(words),
        data(workspace.take<float>(count * copies * words)) {}

  float* at(int64_t kv_group, int64_t tile, int64_t copy) const {
    return data + ((kv_group * tiles + tile) * copies + copy) * words;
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
  Backward(const CpuTiling& tiling, const BackwardTensors& tensors, const BackwardSplit& split, int slots,
           Workspace& workspace)
      : tiling_(tiling),
        problem_(tiling.problem),
        kernels_(tiling.kernels),
        tensors_(tensors),
        split_(split),
        slots_(slots),
        workers_(std::min<int64_t>(split.kv_groups * split.items, tiling.threads)),
        scratch_(tiling, slots, workers_, workspace),
        queries_(split.kv_groups, tiling.query_tiles, split.queries().copies, query_sums(tiling).words(), workspace),
        keys_(split.kv_groups, tiling.key_tiles, split.keys().copies,
              key_sums(tiling).words() + value_sums(tiling).words(), workspace),
        own_key_tiles_(open_key_tiles()),
        own_keys_(workspace.take<float>(workers_ * own_key_tiles_ * keys_.words)) {}

  void run(const Executor& executor) const {
    const int64_t shared_tiles = queries_.count + keys_.count;
    executor.for_each(shared_tiles, [&](int64_t index, int) {
      return index < queries_.count ? queries_.clear(index) : keys_.clear(index - queries_.count);
    });
    for (int64_t round = 0; round < split_.rounds; ++round) {
      executor.for_each(split_.kv_groups * split_.items,
                        [&](int64_t item, int worker) { run_item(item, round, worker); });
    }
    executor.for_each(shared_tiles, [&](int64_t index, int) { store_shared(index); });
  }

 private:
  /// What `sweep` does with the tiles of one item.
  struct Steps {
    const Backward& pass;
    const Scratch& scratch;
    int64_t kv_group;  // counted from the split's first
    int64_t query_copy, key_copy;
    float* own_keys;
    const CpuTiling& tiling = pass.tiling_;
    const Kernels& kernels = pass.kernels_;
    Product of_scores = Product::of_scores(tiling);
    Product of_gradients = Product::of_gradients(tiling);

    float* query_sums_of(int slot, const Tile& queries) const {
      if (pass.queries_.copies > 0) return pass.queries_.at(kv_group, queries.index, query_copy);
      return scratch.grad_query + slot * pass.queries_.words;
    }
    float* key_sums_of(int64_t tile) const {
      if (pass.keys_.copies > 0) return pass.keys_.at(kv_group, tile, key_copy);
      return own_keys + tile / pass.split_.keys().parts % pass.own_key_tiles_ * pass.keys_.words;
    }

    auto query_inputs() const { return Rows::inputs(tiling, pass.tensors_); }
    const Tensor* query_result() const { return &pass.tensors_.grad_query; }

    void begin(int slot, const Tile& queries) const {
      pass.pack_queries(queries, scratch.queries[slot]);
      if (pass.queries_.copies == 0) std::fill_n(query_sums_of(slot, queries), pass.queries_.words, 0.0F);
    }

    void open(const Tile& keys) const {
      if (pass.keys_.copies == 0) std::fill_n(key_sums_of(keys.index), pass.keys_.words, 0.0F);
    }
    void close(const Tile& keys) const {
      if (pass.keys_.copies == 0) pass.store_keys(kv_group, keys.index, key_sums_of(keys.index));
    }

    void pack(const Tile& keys) const {
      of_scores.pack_keys(keys, scratch.key_over_channels);
      OperandForm centred = kFiniteLeftOverTokens;
      centred.centre = centre_of(tiling.key_means, keys);
      kernels.pack(block_of(tiling.problem.key, keys), centred, scratch.key_over_tokens);
      of_gradients.pack_keys(keys, scratch.value_over_channels);
    }

    void add(int slot, const Tile& queries, const Tile& keys, TileVisibility visibility, Lookahead& lookahead) const {
      const PackedQueries& packed = scratch.queries[slot];
      const int rows = visibility.keys;
      const int lanes = tiling.lanes(queries);
      const int head_size = tiling.head_size;
      const int value_size = tiling.value_size;
      const auto multiply = [&](auto... arguments) { kernels.multiply(arguments..., lookahead); };
      of_scores.multiply(scratch.scores, scratch.key_over_channels, packed.rows.query, rows, lanes, lookahead);
      Scores scores = make_scores(tiling, scratch.scores, queries, keys, visibility, scratch.slopes, scratch.dropout);
      of_gradients.multiply(scratch.gradients, scratch.value_over_channels, packed.rows.gradient, rows, lanes,
                            lookahead);
      packed.rows.finish_terms(tiling, pass.tensors_, queries, scores, scratch.gradients);
      const Matrix as_right = kernels.softmax_gradient(scores, scratch.gradients, packed.rows.terms, scratch.slopes,
                                                       pass.row_sums(query_sums_of(slot, queries)), scratch.spare);
      float* sums = key_sums_of(keys.index);
      multiply(pass.grad_value(sums), scratch.scores, packed.gradient_over_tokens, rows, value_size, queries.count,
               true);
      multiply(pass.grad_key(sums), scratch.gradients, packed.query_over_tokens, rows, head_size, queries.count, true);
      multiply(pass.grad_query(query_sums_of(slot, queries)), scratch.key_over_tokens, as_right, head_size, lanes, rows,
               true);
    }

    void end(int slot, const Tile& queries) const {
      if (pass.queries_.copies == 0) pass.store_queries(kv_group, queries.index, query_sums_of(slot, queries));
    }
  };

  /// Where an item has its keys to itself, their sums are its thread's. If all its queries fit the slots, each key tile
  /// closes before the next opens.
  int64_t open_key_tiles() const {
    if (keys_.copies > 0) return 0;
    return tiling_.query_tiles <= slots_ ? 1 : ceil_div(tiling_.key_tiles, split_.keys().parts);
  }

  void run_item(int64_t item, int64_t round, int worker) const {
    const KernelScope scope(kernels_);
    const Scratch scratch = scratch_.of(worker);
    const BackwardSplit::Part query_part = split_.query_part(item % split_.items, round);
    const BackwardSplit::Part key_part = split_.key_part(item % split_.items, round);
    const TileRange queries = TileRange::part(query_part.index, split_.queries().parts, tiling_.query_tiles);
    const TileRange keys = TileRange::part(key_part.index, split_.keys().parts, tiling_.key_tiles);
    const Steps steps{*this,           scratch,       item / split_.items,
                      query_part.copy, key_part.copy, own_keys_ + worker * own_key_tiles_ * keys_.words};

    sweep(tiling_, split_.first_kv_group + steps.kv_group, queries, keys, slots_, steps);
  }

  void pack_queries(const Tile& queries, const PackedQueries& packed) const {
    kernels_.pack(block_of(problem_.query, queries), kFiniteRightOverTokens, packed.query_over_tokens);
    kernels_.pack(block_of(tensors_.grad_output, queries), kRightOverTokens, packed.gradient_over_tokens);
    packed.rows.begin(tiling_, tensors_, queries);
  }

  Matrix grad_query(float* sums) const { return {sums, query_sums(tiling_).stride}; }
  Matrix grad_key(float* sums) const { return {sums, key_sums(tiling_).stride}; }
  Matrix grad_value(float* sums) const { return {sums + key_sums(tiling_).words(), value_sums(tiling_).stride}; }

  Matrix row_sums(float* sums) const {
    const Shape shape = query_sums(tiling_);
    return {tiling_.sums_rows ? sums + (shape.rows - kRowSums) * shape.stride : nullptr, shape.stride};
  }

  /// What a query's row of dS sums to. Where the sum before the slopes misses grad_lse, that is delta's error.
  float sum_of_row(Matrix row_sums, int lane, int64_t row) const {
    const float grad_lse = tensors_.grad_lse != nullptr && tensors_.lse[row] != -INFINITY ? tensors_.grad_lse[row] : 0;
    const auto sum = [&](RowSum which) { return row_sums.data[which * row_sums.stride + lane]; };
    if (was_merged(tensors_, row)) return sum(kGradientSum);
    return problem_.softcap == 0 ? grad_lse : sum(kGradientSum) - (sum(kUncappedSum) - grad_lse) * sum(kSlopeSum);
  }

  void add_centre(const Tile& queries, Matrix sums) const {
    const float* centre = centre_of(tiling_.key_means, queries);
    if (centre == nullptr || (tensors_.grad_lse == nullptr && !tiling_.sums_rows)) return;
    std::array<float, kMaxTile> weights{};
    for (int lane = 0; lane < queries.count; ++lane) {
      weights[lane] = sum_of_row(row_sums(sums.data), lane, tiling_.first_row(queries) + lane);
    }
    for (int channel = 0; channel < tiling_.head_size; ++channel) {
      float* row = sums.data + channel * sums.stride;
      for (int lane = 0; lane < queries.count; ++lane) row[lane] += weights[lane] * centre[channel];
    }
  }

  void store_queries(int64_t kv_group, int64_t tile, float* sums) const {
    const Tile queries = tiling_.query_tile(split_.first_kv_group + kv_group, tile);
    add_centre(queries, grad_query(sums));
    kernels_.store(grad_query(sums), true, problem_.scale, block_of(tensors_.grad_query, queries));
  }

  void store_keys(int64_t kv_group, int64_t tile, float* sums) const {
    const Tile keys = tiling_.key_tile(split_.first_kv_group + kv_group, tile);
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

  const CpuTiling& tiling_;
  const Problem& problem_;
  const Kernels& kernels_;
  const BackwardTensors& tensors_;
  BackwardSplit split_;
  int slots_;
  int64_t workers_;
  PerThread<Scratch> scratch_;
  SharedSums queries_, keys_;
  int64_t own_key_tiles_;
  float* own_keys_;
};

}  // namespace

size_t run_pass(CpuTiling tiling, const BackwardTensors& tensors, const Executor& executor, Workspace workspace,
                bool measure_only) {
  const Problem& problem = tiling.problem;
  const auto centres = [&](const Tensor& tensor, Averaged averaged) {
    return find_centres(tiling, tensor, averaged, executor, workspace, measure_only);
  };
  const bool in_8_bits = Product::of_scores(tiling).in_8_bits();
  if (in_8_bits || problem.centre_keys || problem.centre_capped_keys) {
    tiling.key_means = centres(problem.key, Averaged::all);
    tiling.sums_rows = problem.centre_capped_keys || tensors.given.lse != nullptr;
  }
  if (in_8_bits) tiling.key_centres = centres(problem.key, Averaged::sample);
  if (Product::of_gradients(tiling).in_8_bits()) tiling.value_centres = centres(problem.value, Averaged::sample);
  const BackwardSchedule schedule = schedule_backward(tiling);
  size_t bytes = 0;
  for (const BackwardSplit& split : {schedule.whole, schedule.rest}) {
    Workspace reused = workspace;
    const Backward backward(tiling, tensors, split, schedule.slots, reused);
    if (!measure_only) backward.run(executor);
    bytes = std::max(bytes, reused.bytes());
  }
  if (!problem.mask_gradient) return bytes;
  return std::max(bytes, run_mask_gradient(tiling, tensors, executor, workspace, measure_only));
}

}  // namespace anyattn::cpu
