#include "cpu/visibility.hpp"

#include <array>
#include <cstring>
#include <limits>

namespace anyattn::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

Block mask_block(const Tensor& mask, const Tile& queries, int64_t first_key, int keys) {
  std::byte* corner =
      mask.row(queries.batch, queries.head, queries.first) + first_key * mask.strides[3] * size_of(mask.dtype);
  return {corner, mask.dtype, mask.strides[2], mask.strides[3], queries.count, keys};
}

/// Reads the mask's entries as integers. `hidden` is the one that hides a key.
template <class Bits>
Visibility scan(const Block& mask, Bits hidden) {
  constexpr bool kBoolean = sizeof(Bits) == 1;
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() / 2;
  // For each key: whether any query sees it, and whether any entry changes its score.
  std::array<Bits, kMaxKeyTile> seen{};
  std::array<Bits, kMaxKeyTile> changed{};
  const auto scan_row = [&](const std::byte* entries, int64_t stride) {
    for (int key = 0; key < mask.columns; ++key) {
      Bits entry = 0;
      std::memcpy(&entry, entries + key * stride * int64_t{sizeof(Bits)}, sizeof entry);
      seen[key] |= entry ^ hidden;
      changed[key] |= kBoolean ? Bits(entry == 0) : Bits(entry & kMagnitude);
    }
  };
  const auto summary = [&] {
    int keys = mask.columns;
    while (keys > 0 && seen[keys - 1] == 0) --keys;
    Bits any = 0;
    for (int key = 0; key < keys; ++key) any |= changed[key];
    return Visibility{keys, any != 0};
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
      const Visibility so_far = summary();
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

}  // namespace

Visibility find_visibility(const Problem& problem, const Tile& queries, const Tile& keys) {
  const int64_t end = std::min(keys.first + keys.count, queries.first + queries.count + problem.band.right);
  if (end <= std::max(keys.first, queries.first - problem.band.left)) return {};
  const int count = int(end - keys.first);
  if (!problem.mask.present()) return {count, false};
  const Block mask = mask_block(problem.mask, queries, keys.first, count);
  switch (mask.dtype) {
    case DType::boolean: return scan<uint8_t>(mask, 0);
    case DType::float16: return scan<uint16_t>(mask, 0xfc00);
    case DType::bfloat16: return scan<uint16_t>(mask, 0xff80);
    default: return scan<uint32_t>(mask, 0xff800000);
  }
}

Scores make_scores(const Tiling& tiling, Matrix products, const Tile& queries, const Tile& keys, Visibility visibility,
                   float* slopes) {
  const Problem& problem = tiling.problem;
  const Kernels& kernels = tiling.kernels;
  Scores scores{products, visibility.keys, tiling.lanes(queries), problem.scale};
  if (problem.softcap != 0) kernels.apply_softcap(scores, problem.softcap, slopes);
  if (visibility.masked) kernels.apply_mask(scores, mask_block(problem.mask, queries, keys.first, visibility.keys));
  if (scores.scale < std::numeric_limits<float>::min()) kernels.apply_scale(scores);
  apply_band(problem.band, scores, queries, keys);
  return scores;
}

}  // namespace anyattn::cpu
