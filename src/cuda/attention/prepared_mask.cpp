#include "cuda/attention/prepared_mask.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

constexpr KernelFile kMapMask{"attention/visibility/map_mask.cuh", "anyattn_map_mask"};
constexpr KernelFile kScanTiles{"attention/visibility/scan_tiles.cuh", "anyattn_scan_tiles"};
constexpr KernelFile kTabulateBlocks{"attention/visibility/tabulate_blocks.cuh", "anyattn_tabulate_blocks"};
constexpr KernelFile kMapBlocks{"attention/visibility/map_blocks.cuh", "anyattn_map_blocks"};
constexpr KernelFile kMeasureNorms{"attention/visibility/measure_norms.cuh", "anyattn_measure_norms"};
constexpr KernelFile kFindRowTops{"attention/visibility/find_row_tops.cuh", "anyattn_find_row_tops"};
constexpr KernelFile kFindSpans{"attention/visibility/find_spans.cuh", "anyattn_find_spans"};

constexpr int kNormBlocks = 256;

/// A larger mask would leave L2 before the next batch entry reads it.
constexpr int64_t kCachedMaskBytes = 8 << 20;

bool scans_tiles(const Problem& problem) {
  return problem.has_mask(MaskKind::dense) && (has_map(problem) || has_bit_tiles(problem));
}

/// Whether to find the keys that an additive mask hides with a finite bias. That takes a pass over the queries and
/// keys, which skipping a few short tiles would not repay. Under a band, no one key of a key mask is visible to all
/// queries.
bool finds_negligible_keys(const Problem& problem) {
  if (!has_map(problem) || problem.visibility.mask.dtype == DType::boolean) return false;
  const int64_t tokens = std::min(problem.queries, problem.keys);
  return problem.has_mask(MaskKind::dense) || (problem.visibility.band.open() && tokens >= 2048);
}

Kernel row_tops_kernel(const Problem& problem) { return Kernel(kFindRowTops, raw_mask_config(problem)); }
Kernel map_kernel(const Problem& problem) { return Kernel(kMapMask, raw_mask_config(problem)); }
Kernel scan_kernel(const Problem& problem, const TileConfig& tiles) {
  return Kernel(kScanTiles, raw_mask_config(problem), tiles);
}
TileConfig tile_config(const Tiling& tiling, Pass pass) {
  return {tiling.tile_queries, tiling.tile_keys, pass == Pass::backward, true};
}
Kernel norms_kernel(const Problem& problem) { return Kernel(kMeasureNorms, head_config(problem)); }

}  // namespace

kernels::BlockListView view_of_lists(const BlockLists& lists) {
  return {.counts = lists.size() > 0 ? lists.counts : nullptr,
          .indices = lists.indices,
          .batch_stride = lists.batch > 1 ? int(lists.heads) : 0,
          .head_stride = lists.heads > 1 ? 1 : 0,
          .width = int(lists.width),
          .count_stride = int(lists.count_stride),
          .index_stride = int(lists.index_stride)};
}

PreparedMask::PreparedMask(const Problem& problem, const Tiling& tiling, Pass pass, Workspace& workspace)
    : problem_(problem), tiles_(tile_config(tiling, pass)) {
  map_.scoring = {
      .scale = problem.scale,
      .softcap = problem.softcap,
      .sizes = {int(problem.batch), int(problem.heads), int(problem.group()), int(problem.queries), int(problem.keys)},
      .left = int(std::min(problem.visibility.band.left, problem.queries)),
      .right = int(std::min(problem.visibility.band.right, problem.keys)),
      .mask = view_of(problem.visibility.mask),
      .dropout = Dropout::with_probability(problem.dropout),
      .dropout_seed = reinterpret_cast<const unsigned long long*>(problem.dropout_seed)};
  if (const auto& packing = problem.visibility.packing) {
    map_.scoring.packing = {packing->query_starts, packing->key_starts, int(packing->count), workspace.take<int>(1),
                            workspace.take<int>(std::max<int64_t>(packing->count, 1) * problem.kv_heads)};
    map_.scoring.keys_of_query = spans_ = workspace.take<kernels::Span>(problem.queries + problem.keys);
    map_.scoring.queries_of_key = spans_ + problem.queries;
    map_.scoring.sequence_of = sequence_of_ = workspace.take<int>(problem.queries + problem.keys);
  }
  if (has_map(problem) || has_bit_tiles(problem)) lay_out_tiles(workspace);
  if (tiling.stages_biases) lay_out_biases(workspace);
  if (problem.visibility.blocks) lay_out_blocks(workspace);
  if (finds_negligible_keys(problem)) {
    map_.norms = norms_ = workspace.take<kernels::Norms>(kNormBlocks);
    map_.norm_count = kNormBlocks;
    if (problem.has_mask(MaskKind::dense))
      map_.row_tops = workspace.take<float>(map_lines_ / map_.lines * problem.queries);
  }
}

void PreparedMask::lay_out_tiles(Workspace& workspace) {
  const Tensor& mask = problem_.visibility.mask;
  const bool by_batch = mask.strides[0] != 0;
  const bool by_head = mask.strides[1] != 0;
  const bool dense = problem_.has_mask(MaskKind::dense);
  const bool along_queries = dense && tiles_.backward;
  const int query_tiles = dense ? int(ceil_div(problem_.queries, tiles_.tile_queries)) : 1;
  const int key_tiles = int(ceil_div(problem_.keys, tiles_.tile_keys));
  map_.heads = by_head ? int(problem_.heads) : 1;
  map_.lines = along_queries ? key_tiles : query_tiles;
  map_.tile_keys = tiles_.tile_keys;
  map_.aligned = has_aligned_rows(mask, 16);
  map_lines_ = (by_batch ? problem_.batch : 1) * map_.heads * map_.lines;

  const int tiles = along_queries ? query_tiles : key_tiles;
  map_.scoring.map = {.lines = has_map(problem_) ? workspace.take<int>(map_lines_ * (2 * tiles + 1)) : nullptr,
                      .tiles = tiles,
                      .batch_stride = by_batch ? map_.heads * map_.lines : 0,
                      .head_stride = by_head ? map_.lines : 0};
  if (!dense) map_.scoring.key_bias = workspace.take<float>(map_lines_ * tiles * tiles_.tile_keys);
  if (has_bit_tiles(problem_)) {
    const int rows = along_queries ? tiles_.tile_keys : tiles_.tile_queries;
    const int columns = along_queries ? tiles_.tile_queries : tiles_.tile_keys;
    map_.scoring.bit_tiles =
        workspace.take<unsigned>(map_lines_ * tiles * (rows / 16) * kernels::bit_words(columns) * 32);
  }
}

void PreparedMask::lay_out_biases(Workspace& workspace) {
  const Tensor& mask = problem_.visibility.mask;
  kernels::View view = biases_.emplace(distinct_part(mask), workspace).view();
  if (mask.strides[0] == 0) view.batch_stride = 0;
  if (mask.strides[1] == 0) view.head_stride = 0;
  map_.scoring.biases = view;
  map_.scoring.heads_outer = view.batch_stride == 0 && view.head_stride != 0 &&
                             distinct_elements(mask) * size_of(mask.dtype) > kCachedMaskBytes;
}

void PreparedMask::lay_out_blocks(Workspace& workspace) {
  const Blocks& blocks = problem_.visibility.blocks.value();
  const int64_t matrices = blocks.batch() * blocks.heads();
  const int batch_stride = blocks.batch() > 1 ? int(blocks.heads()) : 0;
  const int head_stride = blocks.heads() > 1 ? 1 : 0;
  map_.scoring.blocks = {.kinds = workspace.take<int>(matrices * (blocks.rows + 1) * blocks.columns),
                         .tiles = blocks.tiles,
                         .drawn = workspace.take<int>(1),
                         .queries = kernels::Divisor(blocks.queries),
                         .keys = kernels::Divisor(blocks.keys),
                         .rows = int(blocks.rows),
                         .columns = int(blocks.columns),
                         .batch_stride = batch_stride,
                         .head_stride = head_stride};
  const int query_tiles = int(ceil_div(problem_.queries, tiles_.tile_queries));
  const int key_tiles = int(ceil_div(problem_.keys, tiles_.tile_keys));
  const int tiles = tiles_.backward ? query_tiles : key_tiles;
  map_.lines = tiles_.backward ? key_tiles : query_tiles;
  map_.scoring.map = {workspace.take<int>(matrices * map_.lines * (2 * tiles + 1)), tiles, batch_stride * map_.lines,
                      head_stride * map_.lines};
}

void PreparedMask::map_blocks(Launcher& launcher) const {
  const Blocks& blocks = problem_.visibility.blocks.value();
  const bool finds_centres = uses_int8(problem_) || (tiles_.backward && problem_.centre_keys);
  const kernels::MapBlocksParams params{.scoring = scoring(),
                                        .full = view_of_lists(blocks.full),
                                        .partial = view_of_lists(blocks.partial),
                                        .first_tiles = blocks.first_tiles,
                                        .tile_count = int(blocks.tile_count),
                                        .heads = int(blocks.heads()),
                                        .lines = map_.lines,
                                        .witnesses = finds_centres ? int(blocks.columns) : 0,
                                        .tile_queries = tiles_.tile_queries,
                                        .tile_keys = tiles_.tile_keys,
                                        .backward = tiles_.backward};
  const auto geometry = [&](int64_t warps) {
    return Geometry{blocks.batch() * blocks.heads() * ceil_div(warps, kernels::kBlockWarps), 32 * kernels::kBlockWarps};
  };
  launcher.launch(Kernel(kTabulateBlocks), geometry(blocks.rows), params);
  launcher.launch(Kernel(kMapBlocks), geometry(params.lines + params.witnesses), params);
}

kernels::TensorMap PreparedMask::bias_map() const {
  Tensor pairs = biases_.value().tensor();  // TMA is told of 16-bit elements only
  const int64_t factor = size_of(pairs.dtype) / 2;
  pairs.shape[3] *= factor;
  for (size_t axis = 0; axis < 3; ++axis) pairs.strides[axis] *= factor;
  return tensor_map(pairs, tiles_.tile_queries, kernels::widest_swizzle(int(2 * factor * tiles_.tile_keys)));
}

std::vector<Kernel> PreparedMask::kernels_for(const Problem& problem, const Tiling& tiling, Pass pass) {
  if (problem.visibility.blocks) return {Kernel(kTabulateBlocks), Kernel(kMapBlocks)};
  std::vector<Kernel> list;
  if (problem.visibility.packing) list.emplace_back(kFindSpans);
  if (finds_negligible_keys(problem)) list.push_back(norms_kernel(problem));
  if (finds_negligible_keys(problem) && problem.has_mask(MaskKind::dense)) list.push_back(row_tops_kernel(problem));
  if (tiling.stages_biases) list.push_back(AlignedInput::kernel(problem.visibility.mask.dtype));
  if (scans_tiles(problem)) list.push_back(scan_kernel(problem, tile_config(tiling, pass)));
  if (has_map(problem)) list.push_back(map_kernel(problem));
  return list;
}

void PreparedMask::fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key) const {
  if (problem_.visibility.blocks) return map_blocks(launcher);
  if (problem_.visibility.packing) {
    launcher.launch(Kernel(kFindSpans), {ceil_div(problem_.queries + problem_.keys, 256), 256},
                    kernels::FindSpansParams{scoring(), spans_, sequence_of_});
  }
  if (norms_ != nullptr) {
    launcher.launch(norms_kernel(problem_), {kNormBlocks, 1024},
                    kernels::MeasureNormsParams{query.view(), key.view(), scoring().sizes, norms_});
  }
  if (map_.row_tops != nullptr)
    launcher.launch(row_tops_kernel(problem_), {map_lines_ / map_.lines * ceil_div(problem_.queries, 8), 256}, map_);
  if (biases_) biases_->fill(launcher);
  const int tiles = scoring().map.tiles;
  if (scans_tiles(problem_))
    launcher.launch(scan_kernel(problem_, tiles_), {map_lines_ * tiles, kernels::kScanThreads}, map_);
  if (scoring().map.lines != nullptr) {
    const int warps = problem_.has_mask(MaskKind::key) ? std::min(tiles, 32) : 1;
    launcher.launch(map_kernel(problem_), {map_lines_, 32 * warps}, map_);
  }
}

}  // namespace anyattn::cuda
