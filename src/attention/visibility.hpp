// Which keys each query sees: those that every part of a Visibility allows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/tensor.hpp"

namespace anyattn {

/// Query i sees the keys i - left <= j <= i + right. Causal attention has right = 0.
struct Band {
  static constexpr int64_t kOpen = int64_t{1} << 40;  // past any length, and safe to add to one
  int64_t left = kOpen;
  int64_t right = kOpen;

  bool open() const { return left == kOpen && right == kOpen; }
  /// Each query sees all keys up to some point.
  bool causal() const { return left == kOpen && right != kOpen; }
};

/// Sequences packed along the token axis. The arrays hold count + 1 entries, on the tensors' device.
struct Packing {
  int64_t count = 0;
  const int32_t* query_starts = nullptr;
  const int32_t* key_starts = nullptr;
};

/// See anyattn_block_lists. Lists that are left out have a batch of 0.
struct BlockLists {
  const int32_t* counts = nullptr;
  const int32_t* indices = nullptr;
  int64_t batch = 0, heads = 0, rows = 0, width = 0;
  int64_t count_stride = 0, index_stride = 0;

  int64_t size() const { return batch * heads * rows; }
  int64_t list_of(int64_t sample, int64_t head, int64_t row) const {
    return ((batch > 1 ? sample : 0) * heads + (heads > 1 ? head : 0)) * rows + row;
  }
  int32_t count(int64_t list) const { return counts[list * count_stride]; }
  int32_t column(int64_t list, int64_t entry) const { return indices[list * index_stride + entry]; }
};

/// Block-sparse attention: only the listed blocks are visible, and of a partial one only what its bit tile shows.
struct Blocks {
  int64_t queries = 0, keys = 0;  // in a block
  int64_t rows = 0, columns = 0;
  BlockLists full, partial;
  const int32_t* first_tiles = nullptr;  // null without bit tiles
  const uint32_t* tiles = nullptr;
  int64_t tile_count = 0;

  /// The samples and the heads that may differ.
  int64_t batch() const { return std::max({full.batch, partial.batch, int64_t{1}}); }
  int64_t heads() const { return std::max({full.heads, partial.heads, int64_t{1}}); }
  int64_t tile_of(int64_t list, int32_t entry) const {
    const int64_t first = first_tiles[list * partial.count_stride];
    return first >= 0 ? first + entry : ~first + partial.column(list, entry);
  }
  const uint32_t* bits(int64_t tile, int64_t query) const {
    return tiles + (tile * queries + query) * ceil_div(keys, 32);
  }
};

/// A key mask is the same for every query; a dense one is not.
enum class MaskKind { none, key, dense };

struct Visibility {
  Band band;  // a side that hides nothing is open
  std::optional<Packing> packing;
  std::optional<Blocks> blocks;  // never with packing or a mask
  MaskKind mask_kind = MaskKind::none;
  Tensor mask;  // boolean or additive; (batch, heads, queries, keys) in full, with stride 0 on every broadcast axis
};

}  // namespace anyattn
