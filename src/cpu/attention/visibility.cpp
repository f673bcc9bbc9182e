#include "cpu/attention/visibility.hpp"

#include <array>
#include <cstring>
#include <limits>

#include "attention/dropout.hpp"
#include "cpu/attention/block_map.hpp"
#include "cpu/attention/underflow.hpp"

namespace anyattn::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// Reads the mask's entries as integers. `shows` gives 0 for one that hides its key.
template <class Bits, class Shows>
TileVisibility scan(const Block& mask, Shows shows) {
  constexpr bool kBoolean = sizeof(Bits) == 1;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() / 2;
  // For each key: whether any query sees it, and whether any entry changes its score.
  std::array<Bits, kMaxTile> seen{};
  std::array<Bits, kMaxTile> changed{};
  const auto scan_row = [&](const std::byte* entries, int64_t stride) {
    for (int key = 0; key < mask.columns; ++key) {
      Bits entry = 0;
      std::memcpy(&entry, entries + key * stride * int64_t{sizeof(Bits)}, sizeof entry);
      seen[key] |= shows(entry);
      changed[key] |= kBoolean ? Bits(entry == 0) : Bits(entry & kMagnitude);
    }
  };
  const auto summary = [&] {
    int keys = mask.columns;
    while (keys > 0 && seen[keys - 1] == 0) --keys;
    Bits any = 0;
    for (int key = 0; key < keys; ++key) any |= changed[key];
    return TileVisibility{keys, any != 0};
  };

  constexpr int kEarlyRows = 8;  // enough to settle a dense bias or a random mask
  const int rows = mask.row_stride == 0 ? 1 : mask.rows;
  for (int row = 0; row < rows; ++row) {
    const auto* entries = static_cast<const std::byte*>(mask.data) + row * mask.row_stride * int64_t{sizeof(Bits)};
    if (mask.column_stride == 1) {
      scan_row(entries, 1);  // the constant lets the compiler vectorise
    } else {
      scan_row(entries, mask.column_stride);
    }
    if (row + 1 == kEarlyRows) {
      const TileVisibility so_far = summary();
      if (so_far.masked && so_far.keys == mask.columns) return so_far;
    }
  }
  return summary();
}

void apply_band(const Band& band, const Scores& scores, const Tile& queries, const Tile& keys) {
  const int64_t offset = keys.first - queries.first;
  if (offset + scores.keys - 1 <= band.right && queries.count - 1 - offset <= band.left) return;
  for (int key = 0; key < scores.keys; ++key) {
    float* row = scores.values.data + key * scores.values.stride;
    const int64_t begin = std::clamp<int64_t>(offset + key - band.right, 0, queries.count);
    const int64_t end = std::clamp<int64_t>(offset + key + band.left + 1, 0, queries.count);
    std::fill(row, row + begin, kHidden);
    std::fill(row + end, row + scores.lanes, kHidden);
  }
}

Matrix draw_dropout(const CpuTiling& tiling, const Scores& scores, const Tile& queries, const Tile& keys,
                    Matrix factors) {
  const Problem& problem = tiling.problem;
  const Dropout dropout = Dropout::with_probability(problem.dropout);
  const int lanes_before = int(queries.first % kDrawSide);
  const int keys_before = int(keys.first % kDrawSide);
  const Draws draws{.seed = *problem.dropout_seed,
                    .matrix = uint64_t(queries.batch * problem.heads + queries.head),
                    .first_query = uint32_t(queries.first - lanes_before),
                    .first_key = uint32_t(keys.first - keys_before),
                    .threshold = dropout.threshold,
                    .factor = dropout.factor};
  tiling.kernels.draw_dropout(draws, keys_before + scores.keys, lanes_before + scores.lanes, factors);
  return {factors.data + keys_before * factors.stride + lanes_before, factors.stride};
}

}  // namespace

TileVisibility find_visibility(const CpuTiling& tiling, const Tile& queries, const Tile& keys) {
  const Problem& problem = tiling.problem;
  const int64_t end = std::min(keys.first + keys.count, queries.first + queries.count + tiling.band.right);
  if (end <= std::max(keys.first, queries.first - tiling.band.left)) return {};
  const int count = int(end - keys.first);
  if (problem.visibility.blocks) return find_listed(tiling, queries, keys.first, count);
  if (!problem.visibility.mask.present()) return {count, false};
  const Block mask = mask_block(problem.visibility.mask, queries, keys.first, count);
  if (mask.dtype == DType::boolean) return scan<uint8_t>(mask, [](uint8_t entry) { return entry; });
  const uint32_t hidden = entry_at_most(mask.dtype, kHidden);
  const uint32_t low = tiling.hiding_entries == nullptr
                           ? hidden
                           : tiling.hiding_entries[queries.kv_group * tiling.query_tiles + queries.index];
  const auto scan_as = [&]<class Bits>(Bits first, Bits last) {
    return scan<Bits>(mask, [=](Bits entry) { return Bits(Bits(entry - first) > Bits(last - first)); });
  };
  return mask.dtype == DType::float32 ? scan_as(low, hidden) : scan_as(uint16_t(low), uint16_t(hidden));
}

bool sees_several_key_tiles(const CpuTiling& tiling, const Tile& queries) {
  if (tiling.key_tiles <= 1) return false;
  const int64_t first_key = std::max<int64_t>(0, queries.first - tiling.band.left - tiling.region.first_key);
  int seen = 0;
  for (int64_t index = first_key / tiling.tile_keys; index < tiling.key_tiles && seen < 2; ++index) {
    seen += int(find_visibility(tiling, queries, tiling.key_tile(queries.kv_group, index)).keys > 0);
  }
  return seen > 1;
}

Scores make_scores(const CpuTiling& tiling, Matrix products, const Tile& queries, const Tile& keys,
                   TileVisibility visibility, float* slopes, Matrix dropout) {
  const Problem& problem = tiling.problem;
  const Kernels& kernels = tiling.kernels;
  Scores scores{products, visibility.keys, tiling.lanes(queries), problem.scale, {}, false};
  if (problem.softcap != 0) kernels.apply_softcap(scores, problem.softcap, slopes);
  if (visibility.masked && problem.visibility.blocks) {
    apply_blocks(tiling, scores, queries, keys.first);
  } else if (visibility.masked) {
    kernels.apply_mask(scores, mask_block(problem.visibility.mask, queries, keys.first, visibility.keys));
  }
  if (scores.scale < std::numeric_limits<float>::min()) kernels.apply_scale(scores);
  apply_band(tiling.band, scores, queries, keys);
  if (problem.dropout > 0) scores.dropout = draw_dropout(tiling, scores, queries, keys, dropout);
  return scores;
}

}  // namespace anyattn::cpu
