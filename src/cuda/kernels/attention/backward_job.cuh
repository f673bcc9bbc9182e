// How the backward's work is cut into jobs, and where a job's results go.
#pragma once

#include "attention/visibility/mask.cuh"
#include "common/sums.cuh"

namespace anyattn::kernels {

/// One tile of keys under one query head, against a range of query tiles. It takes them last first; see ordering.cuh.
template <class Config>
struct BackwardJob {
  int batch, head, first_key;
  int steps;     // negative when no job is left
  int sum_slot;  // the tile of key and value sums to add to; negative to write the gradients directly
  int partial;   // whether a key mask or the end of the keys hides or biases any of them
  Walk<Config, Config::dense_mask> walk;

  /// Jobs that run at the same time share a head and a part, so that its queries and their sums stay in L2.
  DEVICE static BackwardJob at(u32 index, const BackwardParams& params) {
    const BackwardSchedule& schedule = params.schedule;
    const Sizes& sizes = params.scoring.sizes;
    const u32 whole = schedule.whole_units;
    const u32 cut_units = schedule.units - whole;
    if (index >= whole + cut_units * schedule.parts) return {.steps = -1};

    const bool cut = index >= whole;
    const u32 position = cut ? whole + (index - whole) % cut_units : index;
    const u32 unit = Config::ordered ? interleaved(position, schedule) : position;
    const u32 part = cut ? (index - whole) / cut_units : 0;
    const u32 matrix = unit / schedule.key_tiles;
    const int key_tile = int(unit % schedule.key_tiles);
    BackwardJob job{int(matrix / sizes.heads), int(matrix % sizes.heads), key_tile * Config::tile_keys};
    job.sum_slot = cut ? int(matrix / sizes.group * schedule.key_tiles + key_tile - whole) : -1;
    if (Config::deterministic && cut)
      job.sum_slot = job.sum_slot * schedule.copies + int(matrix % sizes.group * schedule.parts + part);

    const auto tile = job.mask(params).key_tile(job.first_key);
    job.partial = int(tile.partial);
    if (tile.hidden && !Config::one_key_tile) return job;  // the only tile must run, as nothing else writes dQ

    job.walk = job.mask(params).query_walk(job.first_key);
    const u32 tiles = job.walk.end - job.walk.first;
    if (cut) {
      job.walk.end = job.walk.first + int(tiles * (part + 1) / schedule.parts);
      job.walk.first += int(tiles * part / schedule.parts);
    }
    job.steps = job.walk.end - job.walk.first;
    return job;
  }

  DEVICE Mask<Config> mask(const BackwardParams& params) const { return {params.scoring, batch, head}; }
  DEVICE int matrix(const BackwardParams& params) const { return batch * params.scoring.sizes.heads + head; }
  DEVICE int key_head(const BackwardParams& params) const { return int(u32(head) / params.scoring.sizes.group); }
  DEVICE Visit visit(int step) const { return walk[walk.end - 1 - step]; }
  DEVICE int first_query(int step) const { return visit(step).tile * Config::tile_queries; }

  /// Whether anything hides or biases a score of this step, `partial` aside.
  DEVICE bool step_is_partial(int step, const BackwardParams& params) const {
    return visit(step).partial || mask(params).cuts(first_query(step), first_key);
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
    return keys.scales + i64(u32(matrix(params)) / params.scoring.sizes.group) * keys.pitch + first_key;
  }

  /// Adds a warp's sums of dS for 16 queries, which the first lane of each row holds.
  DEVICE void add_row_sums(float upper, float lower, int query, const BackwardParams& params) const {
    if (thread_column() != 0) return;
    float* sums = params.buffers.row_sums + first_summed_row(params) + query;
    atomicAdd(sums + thread_row(), upper);
    atomicAdd(sums + thread_row() + 8, lower);
  }

  /// With one tile of keys, a warp's dS K is the whole gradient of its 16 queries.
  template <int Columns>
  DEVICE void store_grad_query(Fragment<Columns>& x, int query, const Span& channels,
                               const BackwardParams& params) const {
    x.scale_rows({params.scoring.scale, params.scoring.scale});
    store_fragment<Config::element, Config::aligned>(x, params.grad_query,
                                                     {batch, head, {query, params.scoring.sizes.queries}, channels});
  }

  /// These two take a warp's sums for 16 keys, from the job's row `row` on.
  template <int Columns>
  DEVICE void deliver_grad_key(Fragment<Columns>& x, int row, const Span& channels,
                               const BackwardParams& params) const {
    x.scale_rows({params.scoring.scale, params.scoring.scale});
    deliver<Config::head_size>(x, row, channels, params.grad_key, params.buffers.key_sums, params);
  }
  template <int Columns>
  DEVICE void deliver_grad_value(Fragment<Columns>& x, int row, const Span& channels,
                                 const BackwardParams& params) const {
    const float factor = Mask<Config>::kept_factor(params.scoring);
    x.scale_rows({factor, factor});
    deliver<Config::value_size>(x, row, channels, params.grad_value, params.buffers.value_sums, params);
  }

 private:
  /// Where the head starts in the job's copy of the queries' sums.
  DEVICE i64 first_summed_row(const BackwardParams& params) const {
    const u32 copy = u32(first_key) / Config::tile_keys % Config::query_copies;
    return i64(matrix(params)) * params.buffers.row_blocks * kStatisticsRows + copy * params.buffers.summed_queries;
  }

  /// An ordered job runs some steps behind the one with the key tile before, and no unit is cut into parts. Taking
  /// several heads in turn lets that much time pass between the two.
  DEVICE static u32 interleaved(u32 position, const BackwardSchedule& schedule) {
    const u32 group = schedule.interleaved_heads;
    const u32 tiles = schedule.key_tiles;
    const u32 first_matrix = position / (group * tiles) * group;
    const u32 heads = min(group, schedule.units / tiles - first_matrix);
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
