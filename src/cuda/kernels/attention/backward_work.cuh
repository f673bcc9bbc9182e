// The backward's work tiles, and where their results go.
#pragma once

#include "attention/params.hpp"
#include "attention/quantise/quantised.cuh"
#include "attention/visibility/element_mask.cuh"
#include "common/sums.cuh"

namespace anyattn::kernels {

/// One tile of keys under one query head, against a range of query tiles. It takes them last first; see
/// ordered_add.cuh.
template <class Config>
struct BackwardWork {
  /// Whether `mma` centres the keys itself. In 8 bits they come to it centred.
  static constexpr bool kSubtractsCentre = Config::centred_keys && !Config::int8;

  int batch, head, first_key;
  int steps;     // negative when no work tile is left
  int sum_slot;  // the tile of key and value sums to add to; negative to write the gradients directly
  int partial;   // whether a key mask or the end of the keys hides or biases any of them
  typename TileWalk<Config>::QueryWalk walk;

  /// Work tiles that run at the same time share a head and a split, so that its queries and their sums stay in L2.
  DEVICE static BackwardWork at(u32 index, const BackwardParams& params) {
    const BackwardSchedule& schedule = params.schedule;
    const Sizes& sizes = params.scoring.sizes;
    const u32 unsplit = schedule.unsplit;
    const u32 split_tiles = schedule.work_tiles - unsplit;
    if (index >= unsplit + split_tiles * schedule.splits) return {.steps = -1};

    const bool is_split = index >= unsplit;
    const u32 position = is_split ? unsplit + (index - unsplit) % split_tiles : index;
    const u32 work_tile = Config::ordered || Config::banded ? interleaved(position, schedule) : position;
    const u32 split = is_split ? (index - unsplit) / split_tiles : 0;
    const u32 matrix = work_tile / schedule.key_tiles;
    const int key_tile = int(work_tile % schedule.key_tiles);
    BackwardWork work{int(matrix / sizes.heads), int(matrix % sizes.heads), key_tile * Config::tile_keys};
    work.sum_slot = is_split ? int(matrix / sizes.gqa_group * schedule.key_tiles + key_tile - unsplit) : -1;
    if (Config::deterministic && is_split)
      work.sum_slot = work.sum_slot * schedule.copies + int(matrix % sizes.gqa_group * schedule.splits + split);

    const auto tile = work.mask(params).key_tile(work.first_key);
    work.partial = int(tile.partial);
    if (tile.hidden && !Config::one_key_tile) return work;  // the only tile must run, as nothing else writes dQ

    work.walk = work.mask(params).query_walk(work.first_key);
    const u32 tiles = work.walk.end - work.walk.first;
    if (is_split) {
      work.walk.end = work.walk.first + int(tiles * (split + 1) / schedule.splits);
      work.walk.first += int(tiles * split / schedule.splits);
    }
    work.steps = work.walk.end - work.walk.first;
    return work;
  }

  DEVICE ElementMask<Config> mask(const BackwardParams& params) const { return {params.scoring, batch, head}; }
  DEVICE int matrix(const BackwardParams& params) const { return batch * params.scoring.sizes.heads + head; }
  DEVICE int key_head(const BackwardParams& params) const { return int(u32(head) / params.scoring.sizes.gqa_group); }
  DEVICE Visit visit(int step) const { return walk[walk.end - 1 - step]; }
  DEVICE int first_query(int step) const { return visit(step).tile * Config::tile_queries; }

  /// As for ElementMask.
  template <class Staged>
  DEVICE auto dense_tile(int step, int row, const Staged& staged, const BackwardParams& params) const {
    return mask(params).dense_tile(first_key, visit(step), row, staged);
  }

  DEVICE const RowStatistics* statistics(int query, const BackwardParams& params) const {
    return params.buffers.statistics + i64(matrix(params)) * params.buffers.row_blocks + u32(query) / kStatisticsRows;
  }

  DEVICE SumBlock* query_slab(int query, const BackwardParams& params) const {
    return slab_at<Config::head_size>(params.buffers.query_sums, first_summed_row(params) + query);
  }

  /// The scales of the queries that `statistics` covers.
  DEVICE const float* query_scales(int query, const BackwardParams& params) const {
    const QuantisedRows& queries = params.quantised.query;
    return queries.scales + i64(matrix(params)) * queries.pitch + u32(query) / kStatisticsRows * kStatisticsRows;
  }
  DEVICE const float* key_scales(const BackwardParams& params) const {
    const QuantisedRows& keys = params.quantised.key;
    return keys.scales + i64(u32(matrix(params)) / params.scoring.sizes.gqa_group) * keys.pitch + first_key;
  }

  /// The centre of one of the work tile's keys.
  DEVICE const float* centre(int row, const BackwardParams& params) const {
    const Sizes& sizes = params.scoring.sizes;
    return params.key_centres +
           centre_offset<Config::head_size, Config::packed>(params.scoring, batch, key_head(params),
                                                            sizes.queries + min(first_key + row, sizes.keys - 1));
  }

  DEVICE float* row_sums(int query, const BackwardParams& params) const {
    return params.buffers.row_sums + first_summed_row(params) + query;
  }

  /// With one tile of keys, a warp's dS K is the whole gradient of its 16 queries.
  template <int Columns>
  DEVICE void store_grad_query(Fragment<Columns>& x, int query, const Span& channels,
                               const BackwardParams& params) const {
    const float factor = params.scoring.scale / (Config::centred_keys ? kCentredKeyFactor : 1.f);
    x.scale_rows({factor, factor});
    store_fragment<Config::element, Config::aligned>(x, params.grad_query,
                                                     {batch, head, {query, params.scoring.sizes.queries}, channels});
  }

  /// These two take a warp's sums for 16 keys, from the work tile's row `row` on.
  template <int Columns>
  DEVICE void deliver_grad_key(Fragment<Columns>& x, int row, const Span& channels,
                               const BackwardParams& params) const {
    const float factor = params.scoring.scale * offsets_factor<Config::packed>(params.scoring);
    x.scale_rows({factor, factor});
    deliver<Config::head_size>(x, row, channels, params.grad_key, params.buffers.key_sums, params);
  }
  template <int Columns>
  DEVICE void deliver_grad_value(Fragment<Columns>& x, int row, const Span& channels,
                                 const BackwardParams& params) const {
    const float factor =
        ScoreTransform<Config>::kept_factor(params.scoring) * offsets_factor<Config::packed>(params.scoring);
    x.scale_rows({factor, factor});
    deliver<Config::value_size>(x, row, channels, params.grad_value, params.buffers.value_sums, params);
  }

 private:
  /// Where the head starts in the work tile's copy of the queries' sums.
  DEVICE i64 first_summed_row(const BackwardParams& params) const {
    const u32 copy = u32(first_key) / Config::tile_keys % Config::query_copies;
    return i64(matrix(params)) * params.buffers.row_blocks * kStatisticsRows + copy * params.buffers.summed_queries;
  }

  /// An ordered work tile runs some steps behind the one with the key tile before, and none is split. Taking
  /// several heads in turn lets that much time pass between the two. It also starts long causal work tiles first.
  DEVICE static u32 interleaved(u32 position, const BackwardSchedule& schedule) {
    const u32 group = schedule.interleaved_heads;
    const u32 tiles = schedule.key_tiles;
    const u32 first_matrix = position / (group * tiles) * group;
    const u32 heads = min(group, schedule.work_tiles / tiles - first_matrix);
    const u32 offset = position - first_matrix * tiles;
    return (first_matrix + offset % heads) * tiles + offset / heads;
  }

  template <int Width, int Columns>
  DEVICE void deliver(const Fragment<Columns>& x, int row, const Span& channels, const View& view, float* sums,
                      const BackwardParams& params) const {
    if (sum_slot < 0) {
      store_fragment<Config::element, Config::aligned>(
          x, view, {batch, head, {first_key + row, params.scoring.sizes.keys}, channels});
    } else if (steps > 0 && first_key + row < params.scoring.sizes.keys) {
      add_to_slab(x, slab_at<Width>(sums, i64(sum_slot) * Config::tile_keys + row), channels);
    }
  }
};

}  // namespace anyattn::kernels
