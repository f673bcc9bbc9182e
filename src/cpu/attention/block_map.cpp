#include "cpu/attention/block_map.hpp"

#include <array>
#include <cstring>

namespace anyattn::cpu {
namespace {

// Any other entry of the map is the number of a bit tile.
constexpr int32_t kHidden = -1, kFull = -2;

constexpr auto kBytesOfBits = [] {
  std::array<std::array<uint8_t, 8>, 256> table{};
  for (size_t bits = 0; bits < 256; ++bits) {
    for (size_t bit = 0; bit < 8; ++bit) table[bits][bit] = bits >> bit & 1;
  }
  return table;
}();

/// The blocks that some tokens overlap. Tokens are counted in 31 bits, and such a division is the faster.
struct Span {
  Span(int64_t token, int64_t tokens, int64_t block)
      : first(uint32_t(token) / uint32_t(block)), last(uint32_t(token + tokens - 1) / uint32_t(block)) {}
  int64_t first, last;
};

const int32_t* map_of(const CpuTiling& tiling, int64_t batch, int64_t head) {
  const Blocks& blocks = *tiling.problem.visibility.blocks;
  const int64_t matrix = (blocks.batch() > 1 ? batch : 0) * blocks.heads() + (blocks.heads() > 1 ? head : 0);
  return tiling.block_map + matrix * blocks.rows * blocks.columns;
}

bool bit_at(const uint32_t* words, int64_t bit) { return (words[bit / 32] >> bit % 32 & 1) != 0; }

void unpack(const uint32_t* words, int64_t bit, int64_t end, uint8_t* bytes) {
  for (; bit < end && bit % 8 != 0; ++bit) *bytes++ = uint8_t(bit_at(words, bit));
  for (; bit + 8 <= end; bit += 8, bytes += 8) {
    std::memcpy(bytes, kBytesOfBits[words[bit / 32] >> bit % 32 & 255].data(), 8);
  }
  for (; bit < end; ++bit) *bytes++ = uint8_t(bit_at(words, bit));
}

}  // namespace

const int32_t* map_blocks(const Problem& problem, const Executor& executor, Workspace& workspace, bool measure_only) {
  if (!problem.visibility.blocks) return nullptr;
  const Blocks& blocks = *problem.visibility.blocks;
  const int64_t matrices = problem.rows() == 0 ? 0 : blocks.batch() * blocks.heads();
  auto* map = workspace.take<int32_t>(matrices * blocks.rows * blocks.columns);
  if (measure_only) return map;
  executor.for_each(matrices, [&](int64_t matrix, int) {
    for (int64_t row = 0; row < blocks.rows; ++row) {
      int32_t* entries = map + (matrix * blocks.rows + row) * blocks.columns;
      std::fill_n(entries, blocks.columns, kHidden);
      const auto enter = [&](const BlockLists& lists, bool has_tiles) {
        if (lists.size() == 0) return;
        const int64_t list = lists.list_of(matrix / blocks.heads(), matrix % blocks.heads(), row);
        for (int32_t entry = 0; entry < lists.count(list); ++entry) {
          entries[lists.column(list, entry)] = has_tiles ? int32_t(blocks.tile_of(list, entry)) : kFull;
        }
      };
      enter(blocks.partial, blocks.first_tiles != nullptr);
      enter(blocks.full, false);
    }
  });
  return map;
}

TileVisibility find_listed(const CpuTiling& tiling, const Tile& queries, int64_t first_key, int keys) {
  const Blocks& blocks = *tiling.problem.visibility.blocks;
  const int32_t* map = map_of(tiling, queries.batch, queries.head);
  const Span rows(queries.first, queries.count, blocks.queries), columns(first_key, keys, blocks.keys);
  TileVisibility visibility;
  bool masked = false;
  for (int64_t column = columns.first; column <= columns.last; ++column) {
    bool listed = false;
    for (int64_t row = rows.first; row <= rows.last; ++row) {
      const int32_t entry = map[row * blocks.columns + column];
      listed |= entry != kHidden;
      masked |= entry != kFull;
    }
    if (listed) visibility = {int(std::min<int64_t>(keys, (column + 1) * blocks.keys - first_key)), masked};
  }
  return visibility;
}

void apply_blocks(const CpuTiling& tiling, Scores& scores, const Tile& queries, int64_t first_key) {
  constexpr int kSide = CpuTiling::kMaxListedTile;
  const Blocks& blocks = *tiling.problem.visibility.blocks;
  const int32_t* map = map_of(tiling, queries.batch, queries.head);
  const Span rows(queries.first, queries.count, blocks.queries), columns(first_key, scores.keys, blocks.keys);
  alignas(64) std::array<uint8_t, size_t{kSide} * kSide> mask;
  for (int64_t row = rows.first; row <= rows.last; ++row) {
    const int64_t top = row * blocks.queries;
    const int64_t bottom = std::min(top + blocks.queries, queries.first + queries.count);
    for (int64_t column = columns.first; column <= columns.last; ++column) {
      const int32_t entry = map[row * blocks.columns + column];
      const int64_t left = column * blocks.keys;
      const int64_t begin = std::max(left, first_key), end = std::min(left + blocks.keys, first_key + scores.keys);
      for (int64_t query = std::max(top, queries.first); query < bottom; ++query) {
        uint8_t* bytes = mask.data() + (query - queries.first) * kSide + (begin - first_key);
        if (entry >= 0) {
          unpack(blocks.bits(entry, query - top), begin - left, end - left, bytes);
        } else {
          std::fill_n(bytes, end - begin, uint8_t(entry == kFull));
        }
      }
    }
  }
  tiling.kernels.apply_mask(scores, {mask.data(), DType::boolean, kSide, 1, queries.count, scores.keys});
}

bool is_listed(const CpuTiling& tiling, const Tile& key, int64_t first, int64_t last) {
  constexpr int kProbes = 8;
  const Blocks& blocks = *tiling.problem.visibility.blocks;
  const int64_t group = tiling.problem.group(), column = Span(key.first, 1, blocks.keys).first;
  const Span rows(first, last - first + 1, blocks.queries);
  for (int64_t head = 0; head < (blocks.heads() > 1 ? group : std::min<int64_t>(group, 1)); ++head) {
    const int32_t* map = map_of(tiling, key.batch, key.head * group + head);
    for (int64_t row = rows.first; row <= rows.last; ++row) {
      const int32_t entry = map[row * blocks.columns + column];
      if (entry == kFull) return true;
      if (entry == kHidden) continue;
      const int64_t top = row * blocks.queries;
      for (int64_t query = std::min(top + blocks.queries - 1, last); query >= std::max(top, first);
           query -= ceil_div(blocks.queries, kProbes)) {
        if (bit_at(blocks.bits(entry, query - top), key.first - column * blocks.keys)) return true;
      }
    }
  }
  return false;
}

}  // namespace anyattn::cpu
