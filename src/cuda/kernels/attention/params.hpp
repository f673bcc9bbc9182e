// The arguments and Config fields that the forward and the backward have on every back end.
#pragma once

#include "attention/quantise/params.hpp"

#define ANYATTN_TILE_FIELDS(X) \
  X(int, tile_queries, 64)     \
  X(int, tile_keys, 128)       \
  X(bool, backward, false)     \
  X(bool, aligned, true) /* whether the results' rows start at multiples of 8 bytes */

#define ANYATTN_FORWARD_FIELDS(X)                                          \
  X(bool, long_rows, false)  /* whether O needs a two-level accumulator */ \
  X(bool, split_keys, false) /* whether it writes Partials */

#define ANYATTN_RESIDUAL_FIELDS(X) X(bool, residual, true) /* see output_residual.cuh */

#define ANYATTN_CENTRING_FIELDS(X)                                                                          \
  X(bool, centred_keys, false) /* dQ's product reads the keys less their centre, times kCentredKeyFactor */ \
  X(bool, sums_rows, true)     /* or it reads the keys as they are, and the rows of dS are summed beside it */

#define ANYATTN_BACKWARD_FIELDS(X)                                 \
  X(bool, one_key_tile, false) /* then dQ needs no float32 sums */ \
  X(bool, mask_gradient, true)                                     \
  X(bool, deterministic, true)                                     \
  X(int, query_copies, 1) /* of dQ's sums */                       \
  X(bool, ordered, true)  /* these two for ordered_add.cuh */      \
  X(int, order_counters, 4)

#define ANYATTN_FINISH_FIELDS(X) \
  X(int, tile_keys, 128)         \
  X(bool, aligned, true)         \
  X(int, query_copies, 1)

namespace anyattn::kernels {

/// What one stretch of the keys adds to a row. The sums are of exp(score - reference).
struct alignas(16) PartialRow {
  float reference, sum;
  float rounded_sum;  // see output_residual.cuh; 0 if it is not needed
};

struct Partials {
  Divisor splits{1};
  PartialRow* rows = nullptr;  // [batch][heads][queries][splits]
  float* outputs = nullptr;    // for each of those, the channels in whole runs of 8, not yet divided by the sum
};

/// Where a forward's results go, for a kernel that merges them from partial sums.
struct CombineParams {
  Partials partials;
  int batch, heads, queries;
  int lanes;          // of combine_splits.cuh that share the splits of a run: a power of two
  float kept_factor;  // of dropout
  bool aligned;       // whether the output has rows aligned to 16 bytes
  View output;
  float* lse;
  float* lse_residual;
  void* output_residual;
};

constexpr int kCombineThreads = 128;
constexpr int kSplitsAtOnce = 4;  // that each of them loads

/// The order of a causal forward's work tiles, if a group has several heads. They take turns, so that tiles run from
/// the longest to the shortest. Persistent blocks take a tile of each wave, so for them every other wave is reversed.
struct CausalOrder {
  Divisor wave{1}, group_tiles{1}, group_heads{1}, last_group_heads{1};
  unsigned whole_waves_end = 0, last_group = 0;

  struct Place {
    unsigned matrix, position;
  };
  Place operator[](unsigned index) const {
    if (index < whole_waves_end && wave.quotient(whole_waves_end - 1 - index) % 2 == 0)
      index += wave.value - 1 - 2 * wave.remainder(index);
    const unsigned group = group_tiles.quotient(index), offset = group_tiles.remainder(index);
    const Divisor& heads = group == last_group ? last_group_heads : group_heads;
    return {group * group_heads.value + heads.remainder(offset), heads.quotient(offset)};
  }
};

/// A work tile is one tile of queries under one head, against all keys or one split of them. In 8 bits, the inputs are
/// the quantised ones.
struct ForwardParams {
  View query, key, value, output;
  float* lse;
  float* lse_residual;
  void* output_residual;
  Scoring scoring;
  Divisor query_tiles, heads;
  Quantised quantised;
  Centres centres;
  Partials partials;
  CausalOrder causal_order;
};

/// The queries that one RowStatistics covers.
constexpr int kStatisticsRows = 64;
constexpr int kPrepareThreads = 4 * kStatisticsRows;

/// What the backward needs to know about its queries. With lse2 = +inf a row gets no weight at all.
struct alignas(16) RowStatistics {
  float lse2[kStatisticsRows];   // the log-sum-exp, in base 2
  float delta[kStatisticsRows];  // sum(grad_output * output) - grad_lse
  float lse[kStatisticsRows];    // the log-sum-exp again, unrounded, as lse + residual2 * ln(2)
  float residual2[kStatisticsRows];
  int extreme;  // whether some lse is too large for lse2; with packed sequences, a bit for every 16 rows
};

/// A work tile is one tile of keys under one query head. The first `unsplit` write their key and value gradients. Each
/// later one is split along the queries into `splits`, which add theirs into float32 sums.
struct BackwardSchedule {
  int key_tiles;
  int work_tiles, unsplit, splits;
  int copies;             // of the key and value sums: in deterministic mode, one for each work tile that adds to them
  int interleaved_heads;  // where work tiles are ordered or causal
};

constexpr int kGroupCounters = 2;

/// See mma/cooperative_group.cuh.
struct GroupBuffers {
  int* counters;
  void* memory;
  unsigned places;  // the groups that the memory serves at once
};

/// The memory that the backward's three kernels share. The sums are made of sums.cuh's slabs.
struct BackwardBuffers {
  RowStatistics* statistics;  // [batch][heads][row_blocks]
  int row_blocks;
  float* query_sums;
  float* row_sums;  // with `sums_rows`: each query's sum of dS, as it was rounded
  float* key_sums;
  float* value_sums;
  i64 summed_queries, summed_keys;  // the rows that these have, in one copy
  int* counters;                    // the next work tile, then ordered_add.cuh's, then the groups'
  void* zeroed;                     // all of the sums and the counters, in runs of 16 bytes
  i64 zeroed_runs;
  GroupBuffers groups;
};

struct BackwardParams {
  View query, key, value, output, grad_output;
  const float* lse;
  const float* lse_residual;
  const void* output_residual;
  const float* given_lse;  // these two if the forward ran again; see is_merged
  const float* given_lse_residual;
  const float* grad_lse;
  View grad_query, grad_key, grad_value, grad_mask;
  i64 grad_mask_size;
  Scoring scoring;
  Divisor heads, row_blocks;
  BackwardSchedule schedule;
  BackwardBuffers buffers;
  Quantised quantised;
  Quantised grad_weights;  // dO as its queries and V as its keys, where their product is in int8 too
  float* key_centres;
  unsigned centre_blocks;  // the first blocks of prepare_backward.cuh, which find those unless the call is in 8 bits
  bool statistics_wait;    // whether they or the centres are made from what the call's earlier kernels write
};

}  // namespace anyattn::kernels
