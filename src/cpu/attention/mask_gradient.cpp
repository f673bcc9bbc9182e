// The mask's gradient, P * (dP - delta), summed over its axes of size 1. It has a pass of its own because it divides
// the work differently: an item owns a part of the result, and adds that part's terms in a fixed order.
#include <array>
#include <cmath>
#include <numeric>

#include "cpu/attention/passes.hpp"
#include "cpu/attention/products.hpp"
#include "cpu/attention/rows.hpp"
#include "cpu/attention/sweep.hpp"

namespace anyattn::cpu {
namespace {

constexpr int kSlots = 4;

struct Scratch {
  Scratch(const CpuTiling& tiling, int slots, Workspace& workspace)
      : keys(Product::of_scores(tiling).key_shape().take(workspace)),
        values(Product::of_gradients(tiling).key_shape().take(workspace)),
        scores(tiling.scores().take(workspace)),
        gradients(tiling.scores().take(workspace)),
        dropout(tiling.dropout().take(workspace)) {
    const Matrix spare = Rows::spare_shape(tiling).take(workspace);
    for (int i = 0; i < slots; ++i) rows[i] = Rows(tiling, spare, workspace);
  }

  Matrix keys, values, scores, gradients, dropout;
  std::array<Rows, kSlots> rows{};
};

/// Adds a tile, which has a row for each key, to the block. A row stride of 0 sums over the queries.
void add_transposed(Matrix tile, const Block& to) {
  auto* const corner = static_cast<float*>(to.data);
  if (to.row_stride == 0) {
    for (int key = 0; key < to.columns; ++key) {
      const float* row = tile.data + key * tile.stride;
      corner[key] += float(std::accumulate(row, row + to.rows, 0.0));
    }
    return;
  }
  for (int query = 0; query < to.rows; ++query) {
    for (int key = 0; key < to.columns; ++key)
      corner[query * to.row_stride + key] += tile.data[key * tile.stride + query];
  }
}

/// An entry that all keys share moves a row's lse and nothing else, so its gradient is that of the lse.
void sum_over_keys(const Problem& problem, const BackwardTensors& tensors, double* sums) {
  const Tensor& result = tensors.grad_mask;
  const int64_t size = result.shape[0] * result.shape[1] * result.shape[2];
  std::fill_n(sums, size, 0.0);
  for (int64_t row = 0; row < problem.batch * problem.heads * problem.queries; ++row) {
    const int64_t matrix = row / problem.queries;
    double& sum = sums[matrix / problem.heads * result.strides[0] + matrix % problem.heads * result.strides[1] +
                       row % problem.queries * result.strides[2]];
    if (std::isnan(tensors.lse[row])) sum = tensors.lse[row];
    if (std::isfinite(tensors.lse[row]) && tensors.grad_lse != nullptr) sum += tensors.grad_lse[row];
  }
  std::transform(sums, sums + size, static_cast<float*>(result.data), [](double sum) { return float(sum); });
}

/// What `sweep` does with the tiles of one item.
struct Steps {
  const CpuTiling& tiling;
  const BackwardTensors& tensors;
  const Scratch& scratch;
  const Tensor& result;
  const Kernels& kernels = tiling.kernels;
  Product of_scores = Product::of_scores(tiling);
  Product of_gradients = Product::of_gradients(tiling);

  auto query_inputs() const { return Rows::inputs(tiling, tensors); }
  static const Tensor* query_result() { return nullptr; }

  void begin(int slot, const Tile& queries) const { scratch.rows[slot].begin(tiling, tensors, queries); }
  void end(int /*slot*/, const Tile& /*queries*/) const {}
  void open(const Tile& /*keys*/) const {}
  void close(const Tile& /*keys*/) const {}

  void pack(const Tile& keys) const {
    of_scores.pack_keys(keys, scratch.keys);
    of_gradients.pack_keys(keys, scratch.values);
  }

  void add(int slot, const Tile& queries, const Tile& keys, TileVisibility visibility, Lookahead& lookahead) const {
    const int lanes = tiling.lanes(queries);
    of_scores.multiply(scratch.scores, scratch.keys, scratch.rows[slot].query, visibility.keys, lanes, lookahead);
    Scores scores = make_scores(tiling, scratch.scores, queries, keys, visibility, nullptr, scratch.dropout);
    of_gradients.multiply(scratch.gradients, scratch.values, scratch.rows[slot].gradient, visibility.keys, lanes,
                          lookahead);
    scratch.rows[slot].finish_terms(tiling, tensors, queries, scores, scratch.gradients);
    kernels.mask_gradient(scores, scratch.gradients, scratch.rows[slot].terms);
    add_transposed(scratch.gradients, mask_block(result, queries, keys.first, visibility.keys));
  }
};

/// Each matrix of the result is cut into query_parts x key_parts items. Where these are too few for the threads, the
/// result is small, and the heads that it sums over are dealt among copies of it.
struct Split {
  Split(const CpuTiling& tiling, const Extents& shape)
      : summed_batches(shape[0] == 1 ? tiling.problem.batch : 1),
        summed_heads(shape[1] == 1 ? tiling.problem.heads : 1) {
    constexpr int64_t kItemsPerThread = 4;
    const auto fit = [](int64_t wanted, int64_t limit) { return std::max<int64_t>(1, std::min(wanted, limit)); };
    const int64_t matrices = shape[0] * shape[1];
    const int64_t parts = tiling.threads == 1 ? 1 : ceil_div(kItemsPerThread * tiling.threads, matrices);
    query_parts = fit(parts, ceil_div(shape[2], tiling.tile_queries));
    key_parts = fit(ceil_div(parts, query_parts), ceil_div(shape[3], tiling.tile_keys));
    items = matrices * query_parts * key_parts;
    copies = fit(ceil_div(tiling.threads, items), summed_batches * summed_heads);
  }

  int64_t summed_batches, summed_heads;
  int64_t query_parts, key_parts, items, copies;
};

void run_item(const Steps& steps, const Split& split, int64_t item, int64_t copy) {
  const CpuTiling& tiling = steps.tiling;
  const KernelScope scope(tiling.kernels);
  const TileRange keys = TileRange::part(item % split.key_parts, split.key_parts, tiling.key_tiles);
  item /= split.key_parts;
  const TileRange queries = TileRange::part(item % split.query_parts, split.query_parts, tiling.tiles_per_head);
  const int64_t matrix = item / split.query_parts;
  const int64_t group = tiling.problem.group();
  for (int64_t term = copy; term < split.summed_batches * split.summed_heads; term += split.copies) {
    const int64_t batch = matrix / steps.result.shape[1] + term / split.summed_heads;
    const int64_t head = matrix % steps.result.shape[1] + term % split.summed_heads;
    sweep(tiling, batch * tiling.problem.kv_heads + head / group,
          {head % group * tiling.tiles_per_head + queries.first, queries.step, queries.count}, keys, kSlots, steps);
  }
}

}  // namespace

size_t run_mask_gradient(const CpuTiling& tiling, const BackwardTensors& tensors, const Executor& executor,
                         Workspace workspace, bool measure_only) {
  if (tensors.grad_mask.empty()) return 0;
  const Extents& shape = tensors.grad_mask.shape;
  if (shape[3] == 1) {
    auto* const sums = workspace.take<double>(shape[0] * shape[1] * shape[2]);
    if (!measure_only) sum_over_keys(tiling.problem, tensors, sums);
    return workspace.bytes();
  }
  const int64_t size = shape[0] * shape[1] * shape[2] * shape[3];
  const Split split(tiling, shape);
  const int64_t items = split.items * split.copies;
  const PerThread<Scratch> scratch(tiling, kSlots, std::min<int64_t>(items, tiling.threads), workspace);
  float* const others = workspace.take<float>((split.copies - 1) * size);
  if (measure_only) return workspace.bytes();

  auto* const total = static_cast<float*>(tensors.grad_mask.data);
  constexpr int64_t kStretch = 1 << 16;
  executor.for_each(ceil_div(size, kStretch), [&](int64_t index, int) {
    std::fill_n(total + index * kStretch, std::min(kStretch, size - index * kStretch), 0.0F);
  });
  std::fill_n(others, (split.copies - 1) * size, 0.0F);
  executor.for_each(items, [&](int64_t item, int worker) {
    const int64_t copy = item % split.copies;
    Tensor result = tensors.grad_mask;
    if (copy > 0) result.data = others + (copy - 1) * size;
    run_item({tiling, tensors, scratch.of(worker), result}, split, item / split.copies, copy);
  });
  const FloatMode mode;
  for (int64_t copy = 1; copy < split.copies; ++copy) {
    for (int64_t i = 0; i < size; ++i) total[i] += others[(copy - 1) * size + i];
  }
  return workspace.bytes();
}

}  // namespace anyattn::cpu
