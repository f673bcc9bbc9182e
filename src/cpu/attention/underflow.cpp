#include "cpu/attention/underflow.hpp"

#include <cmath>
#include <cstring>
#include <limits>

namespace anyattn::cpu {
namespace {

constexpr double kLargestScore = 2048;
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// Whether the tile's first query has a finite low entry, without which there is little to gain, and each of its
/// queries sees a key with an ordinary entry.
template <class Bits>
bool mask_qualifies(const CpuTiling& tiling, const Tile& queries, MaskLevels<Bits> levels) {
  const Tensor& mask = tiling.problem.visibility.mask;
  const int64_t keys = tiling.problem.keys;
  const auto entry = [&](int64_t query, int64_t key) {
    Bits bits = 0;
    std::memcpy(&bits, mask.row(queries.batch, queries.head, query) + key * mask.strides[3] * int64_t{sizeof bits},
                sizeof bits);
    return bits;
  };
  const auto is_finite_low = [&](Bits bits) { return levels.is_hidden_or_low(bits) && bits != levels.hidden; };
  int64_t key = 0;
  while (key < keys && !is_finite_low(entry(queries.first, key))) ++key;
  if (key == keys) return false;

  for (int64_t query = queries.first; query < queries.first + queries.count; ++query) {
    const int64_t begin = std::max<int64_t>(0, query - tiling.band.left);
    const int64_t end = std::min(keys, query + tiling.band.right + 1);
    // The key that served the last query is the likeliest, and then those after it.
    int64_t untried = end - begin;
    for (; untried > 0; --untried, ++key) {
      if (key < begin || key >= end) key = begin;
      if (entry(query, key) <= levels.ordinary) break;  // a positive NaN passes, and spoils its row either way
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

const bool* find_where_low_entries_hide(const CpuTiling& tiling, const Executor& executor, Workspace& workspace,
                                        bool measure_only) {
  const Problem& problem = tiling.problem;
  if (!problem.visibility.mask.present() || problem.visibility.mask.dtype == DType::boolean ||
      problem.visibility.mask.empty())
    return nullptr;
  const int64_t query_tiles = tiling.kv_groups * tiling.query_tiles;
  const int64_t key_tiles = tiling.kv_groups * tiling.key_tiles;
  bool* const hide = workspace.take<bool>(query_tiles);
  auto* const query_norms = workspace.take<double>(query_tiles);
  auto* const key_norms = workspace.take<double>(key_tiles);
  const PerThread<Scratch> scratch(tiling, 0, std::min<int64_t>(std::max(query_tiles, key_tiles), tiling.threads),
                                   workspace);
  if (measure_only) return nullptr;

  executor.for_each(query_tiles, [&](int64_t index, int worker) {
    const Tile queries = tiling.query_tile(index / tiling.query_tiles, index % tiling.query_tiles);
    hide[index] = with_levels(problem.visibility.mask.dtype,
                              [&](auto levels) { return mask_qualifies(tiling, queries, levels); });
    if (hide[index]) query_norms[index] = scratch.of(worker).largest_norm(tiling, problem.query, queries);
  });
  if (std::find(hide, hide + query_tiles, true) == hide + query_tiles) return nullptr;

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
      hide[index] = hide[index] && factor * query_norms[index] <= kLargestScore;
    }
  }
  return hide;
}

}  // namespace anyattn::cpu
