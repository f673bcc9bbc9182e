// Cuts a problem into tiles, and shapes their buffers.
#pragma once

#include <algorithm>

#include "attention/problem.hpp"
#include "core/workspace.hpp"
#include "cpu/attention/kernels.hpp"
#include "cpu/attention/targets.hpp"
#include "cpu/runtime/simd/float_mode.hpp"

namespace anyattn::cpu {

/// Consecutive tokens of one head.
struct Tile {
  int64_t batch, head, first;
  int count;
  int64_t kv_group;  // counted from the region's first
  int64_t index;     // among its KV group's query tiles or key tiles
};

inline Block block_of(const Tensor& tensor, const Tile& tile) {
  return {tensor.empty() ? nullptr : tensor.row(tile.batch, tile.head, tile.first),
          tensor.dtype,
          tensor.strides[2],
          tensor.strides[3],
          tile.count,
          int(tensor.shape[3])};
}

/// Null without centres.
inline const float* centre_of(Matrix centres, const Tile& tile) {
  return centres.data == nullptr ? nullptr : centres.data + tile.kv_group * centres.stride;
}

/// Of a mask or its gradient.
inline Block mask_block(const Tensor& mask, const Tile& queries, int64_t first_key, int keys) {
  std::byte* corner =
      mask.row(queries.batch, queries.head, queries.first) + first_key * mask.strides[3] * size_of(mask.dtype);
  return {corner, mask.dtype, mask.strides[2], mask.strides[3], queries.count, keys};
}

/// The size of a Matrix.
struct Shape {
  int64_t rows, stride;

  int64_t words() const { return rows * stride; }
  Matrix take(Workspace& workspace) const { return {workspace.take<float>(words()), stride}; }
};

/// The KV groups and tokens that one pass covers: all of them, or those of a packed sequence.
struct Region {
  int64_t first_kv_group, kv_groups;
  int64_t first_query, queries;
  int64_t first_key, keys;
};

/// A KV group is one key head of one batch entry, with the query heads that share it (GQA). Their query tiles are
/// numbered as one sequence.
struct CpuTiling {
  static constexpr int kMaxSlots = 32;
  static constexpr int kDenseSlots = 8;       // the most without block lists
  static constexpr int kStep = 2 * kPadding;  // of tile sizes
  static constexpr int kMaxListedTile = 128;  // with block lists

  const Problem& problem;
  TargetKernels target;
  int threads;
  Region region{0, problem.batch* problem.kv_heads, 0, problem.queries, 0, problem.keys};
  /// If not null, for each KV group and query tile: the highest mask entry that hides its key. See underflow.hpp.
  const uint32_t* hiding_entries = nullptr;
  const int32_t* block_map = nullptr;  // with block lists; see block_map.hpp
  /// If not null, a row for each KV group, which zeros pad. See centres.hpp.
  Matrix key_centres{}, value_centres{};  // for quantising
  Matrix key_means{};                     // for dQ

  bool sums_rows = false;  // whether the backward keeps each RowSum

  const Kernels& kernels = target.kernels(problem.dtype());
  int head_size = int(problem.head_size);
  int value_size = int(problem.value_size);
  int64_t kv_groups = region.kv_groups;
  /// The band between positions in the tensors. The problem's own counts from the region's start.
  Band band{problem.visibility.band.left - (region.first_key - region.first_query),
            problem.visibility.band.right + (region.first_key - region.first_query)};
  // Tiles shrink to fit a short sequence, and so that there is one for each thread.
  int tile_keys = within_blocks(fitted(kernels.key_tile, region.keys), &Blocks::keys);
  int tile_queries = within_blocks(
      fitted(kernels.query_tile, std::min(region.queries, ceil_div(query_rows(), threads))), &Blocks::queries);
  int64_t tiles_per_head = ceil_div(region.queries, tile_queries);
  int64_t query_tiles = tiles_per_head * problem.group();
  int64_t key_tiles = ceil_div(region.keys, tile_keys);

  int64_t query_rows() const { return region.kv_groups * problem.group() * region.queries; }
  static int fitted(int largest, int64_t tokens) {
    return int(std::clamp<int64_t>(round_up(tokens, kStep), kStep, largest));
  }
  /// The largest tile that lies within one block, or else a small one, which overlaps few.
  int within_blocks(int largest, int64_t Blocks::*side) const {
    if (!problem.visibility.blocks) return largest;
    const int64_t block = *problem.visibility.blocks.*side;
    for (int tile = std::min(largest, kMaxListedTile); tile >= kStep; tile -= kStep) {
      if (block % tile == 0) return tile;
    }
    return std::min(largest, block < kMaxListedTile ? kStep : 2 * kStep);
  }

  Tile query_tile(int64_t kv_group, int64_t index) const {
    const int64_t first = index % tiles_per_head * tile_queries;
    const int64_t matrix = region.first_kv_group + kv_group;
    return {matrix / problem.kv_heads,
            matrix % problem.kv_heads * problem.group() + index / tiles_per_head,
            region.first_query + first,
            int(std::min<int64_t>(tile_queries, region.queries - first)),
            kv_group,
            index};
  }
  Tile key_tile(int64_t kv_group, int64_t index) const {
    const int64_t first = index * tile_keys;
    const int64_t matrix = region.first_kv_group + kv_group;
    return {matrix / problem.kv_heads,
            matrix % problem.kv_heads,
            region.first_key + first,
            int(std::min<int64_t>(tile_keys, region.keys - first)),
            kv_group,
            index};
  }
  /// Where the tile starts in `lse` and the arrays like it.
  int64_t first_row(const Tile& queries) const {
    return (queries.batch * problem.heads + queries.head) * problem.queries + queries.first;
  }
  Residual residual_of(const void* all, const Tile& queries) const {
    const int64_t pitch = problem.residual_pitch();
    return {static_cast<uint8_t*>(const_cast<void*>(all)) + first_row(queries) * pitch, pitch};
  }
  int lanes(const Tile& queries) const { return int(round_up(queries.count, kernels.lane_step)); }

  /// For sums, which a product reads only once.
  static Shape dense(int64_t rows, int64_t columns) { return {round_up(rows, kPadding), round_up(columns, kPadding)}; }
  /// For operands. A product reads a narrow panel of a wide one, and rows of an odd number of cache lines spread that
  /// panel over all of the cache's sets.
  static Shape staggered(int64_t rows, int64_t columns) {
    constexpr int kNarrow = 96;
    const Shape shape = dense(rows, columns);
    return {shape.rows, columns > kNarrow ? shape.stride | kPadding : shape.stride};
  }
  Shape scores() const { return staggered(tile_keys, tile_queries); }
  /// A packed sequence's tiles may start anywhere in a square of draws.
  Shape dropout() const {
    return problem.dropout > 0 ? staggered(tile_keys + kDrawSide, tile_queries + kDrawSide) : Shape{};
  }
  Shape operand(OperandForm form, int tokens, int channels) const {
    int& depth = form.sum_over_tokens ? tokens : channels;
    depth = int(ceil_div(depth, kernels.values_per_word));
    return form.transposed ? staggered(channels, tokens) : staggered(tokens, channels);
  }
};

/// Scratch memory for each thread. Scratch is constructed from its arguments and a Workspace.
template <class Scratch>
class PerThread {
 public:
  PerThread(const CpuTiling& tiling, int slots, int64_t threads, Workspace& workspace)
      : tiling_(tiling), slots_(slots) {
    Workspace one;
    [[maybe_unused]] const Scratch measured(tiling, slots, one);
    bytes_ = int64_t(one.bytes());
    memory_ = workspace.take<std::byte>(bytes_ * threads);
  }

  Scratch of(int worker) const {
    Workspace own(memory_ + worker * bytes_);
    return Scratch(tiling_, slots_, own);
  }

 private:
  const CpuTiling& tiling_;
  int slots_;
  int64_t bytes_ = 0;
  std::byte* memory_ = nullptr;
};

/// Readies the thread for the kernels while it lives.
class KernelScope {
 public:
  explicit KernelScope(const Kernels& kernels) : kernels_(kernels) { kernels.enter(); }
  ~KernelScope() { kernels_.leave(); }
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;

 private:
  FloatMode mode_;
  const Kernels& kernels_;
};

}  // namespace anyattn::cpu
