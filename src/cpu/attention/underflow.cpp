#include "cpu/attention/underflow.hpp"

#include <bit>
#include <cmath>
#include <limits>

#include "attention/thresholds.hpp"

namespace anyattn::cpu {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// The highest entry that hides its key from a query that sees one of kHighEnoughBias.
uint32_t hiding_entry(DType dtype, double score_bound) {
  const bool bounded = score_bound < std::numeric_limits<float>::max();
  return entry_at_most(dtype,
                       bounded ? kHighEnoughBias * (1 + kBiasRounding) - underflow_gap(float(score_bound)) : -INFINITY);
}

/// Whether the tile's first query has a finite entry that could hide its key, without which there is little to gain,
/// and each of its queries sees a key whose entry is high enough.
bool mask_qualifies(const CpuTiling& tiling, const Tile& queries) {
  const Tensor& mask = tiling.problem.visibility.mask;
  const int64_t keys = tiling.problem.keys;
  const uint32_t high = entry_at_most(mask.dtype, kHighEnoughBias);
  const uint32_t low = hiding_entry(mask.dtype, 0);
  const uint32_t hidden = entry_at_most(mask.dtype, -INFINITY);
  const auto entry = [&](int64_t query, int64_t key) {
    return entry_at(mask, queries.batch, queries.head, query, key);
  };
  int64_t key = 0;
  while (key < keys && entry(queries.first, key) - low >= hidden - low) ++key;
  if (key == keys) return false;

  for (int64_t query = queries.first; query < queries.first + queries.count; ++query) {
    const int64_t begin = std::max<int64_t>(0, query - tiling.band.left);
    const int64_t end = std::min(keys, query + tiling.band.right + 1);
    // The key that served the last query is the likeliest, and then those after it.
    int64_t untried = end - begin;
    for (; untried > 0; --untried, ++key) {
      if (key < begin || key >= end) key = begin;
      if (entry(query, key) < high) break;  // a positive NaN passes, and spoils its row either way
    }
    if (untried <= 0) return false;
  }
  return true;
}

struct Scratch {
  Scratch(const CpuTiling& tiling, int /*slots*/, Workspace& workspace) {
    const int tokens = std::max(tiling.tile_queries, tiling.tile_keys);
    packed = tiling.operand(kRightOverChannels, tokens, std::max(tiling.head_size, tiling.value_size)).take(workspace);
    squares = workspace.take<float>(tokens);
  }

  /// The largest Euclidean norm among the tile's tokens, or kUnbounded if one is not finite.
  double largest_norm(const CpuTiling& tiling, const Tensor& tensor, const Tile& tile) const {
    const FloatMode mode;
    const Block block = block_of(tensor, tile);
    tiling.kernels.pack(block, kRightOverChannels, packed);
    tiling.kernels.column_dots(squares, packed, packed, tiling.lanes(tile), block.columns);
    float largest = 0;
    for (int token = 0; token < tile.count; ++token) {
      if (!std::isfinite(squares[token])) return kUnbounded;
      largest = std::max(largest, squares[token]);
    }
    // Squares that are too small count as 0.
    return std::sqrt(largest + block.columns * double{std::numeric_limits<float>::min()});
  }

  Matrix packed{};
  float* squares;
};

}  // namespace

uint32_t entry_at_most(DType dtype, float bias) {
  const auto bits = std::bit_cast<uint32_t>(bias);
  if (dtype == DType::float32) return bits;
  if (dtype == DType::bfloat16) return (bits + 0xffff) >> 16;
  constexpr uint32_t kSign = 1U << 31, kRebias = (127 - 15) << 23;
  return 0x8000 | std::min((bits - kSign - kRebias + 0x1fff) >> 13, 0x7c00U);
}

const uint32_t* find_hiding_entries(const CpuTiling& tiling, const Executor& executor, Workspace& workspace,
                                    bool measure_only) {
  const Problem& problem = tiling.problem;
  const Tensor& mask = problem.visibility.mask;
  if (!mask.present() || mask.dtype == DType::boolean || mask.empty()) return nullptr;
  const int64_t query_tiles = tiling.kv_groups * tiling.query_tiles;
  const int64_t key_tiles = tiling.kv_groups * tiling.key_tiles;
  auto* const entries = workspace.take<uint32_t>(query_tiles);
  auto* const query_norms = workspace.take<double>(query_tiles);
  auto* const key_norms = workspace.take<double>(key_tiles);
  const PerThread<Scratch> scratch(tiling, 0, std::min<int64_t>(std::max(query_tiles, key_tiles), tiling.threads),
                                   workspace);
  if (measure_only) return nullptr;

  executor.for_each(query_tiles, [&](int64_t index, int worker) {
    const Tile queries = tiling.query_tile(index / tiling.query_tiles, index % tiling.query_tiles);
    query_norms[index] =
        mask_qualifies(tiling, queries) ? scratch.of(worker).largest_norm(tiling, problem.query, queries) : kUnbounded;
  });
  if (*std::min_element(query_norms, query_norms + query_tiles) == kUnbounded) return nullptr;

  executor.for_each(key_tiles, [&](int64_t index, int worker) {
    const Tile keys = tiling.key_tile(index / tiling.key_tiles, index % tiling.key_tiles);
    const Scratch own = scratch.of(worker);
    // A value that is not finite shows even with a weight of 0.
    const bool finite = own.largest_norm(tiling, problem.value, keys) < kUnbounded;
    key_norms[index] = finite ? own.largest_norm(tiling, problem.key, keys) : kUnbounded;
  });
  const FloatMode mode;
  for (int64_t kv_group = 0; kv_group < tiling.kv_groups; ++kv_group) {
    const double* norms = key_norms + kv_group * tiling.key_tiles;
    const double factor = std::abs(problem.scale) * *std::max_element(norms, norms + tiling.key_tiles);
    for (int64_t index = kv_group * tiling.query_tiles; index < (kv_group + 1) * tiling.query_tiles; ++index) {
      entries[index] = hiding_entry(mask.dtype, factor * query_norms[index]);
    }
  }
  return entries;
}

}  // namespace anyattn::cpu
