// The arguments of every kernel. Both the host compiler and NVRTC read this file, so it includes no standard header.
#pragma once

#include "attention/dropout.hpp"

namespace anyattn::kernels {

using i64 = long long;

/// A CUtensorMap.
struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

/// A view with axes (batch, heads, tokens, channels); a mask's last two are (queries, keys). Strides count elements.
struct View {
  void* data;
  i64 batch_stride, head_stride, token_stride, channel_stride;
};

/// Divides numbers below 2^31 by a multiplication and a shift.
struct Divisor {
  unsigned value, multiplier = 0, shift = 0;

  explicit Divisor(unsigned divisor) : value(divisor) {
    while ((1U << shift) < value) ++shift;
    multiplier = unsigned((((i64{1} << shift) - value) << 32) / value + 1);
  }
  unsigned quotient(unsigned n) const { return (unsigned(1ULL * n * multiplier >> 32) + n) >> shift; }
  unsigned remainder(unsigned n) const { return n - quotient(n) * value; }
};

struct Sizes {
  int batch, heads, group;  // group: query heads for each key head
  int queries, keys;
};

/// The tokens from `first` up to `end`.
struct Span {
  int first, end;
};

/// Lists the tiles that a mask leaves visible. A line runs along the axis that a kernel loops over. It holds
/// `tiles + 1` counts of the visible tiles before each tile, then 2 * index + (it needs masking) for each visible one.
struct TileMap {
  int* lines;  // null if every tile needs masking
  int tiles;
  int batch_stride, head_stride;  // in lines; a dense mask has one line for each tile of the other axis
};

/// Everything that turns products into weights.
struct Scoring {
  float scale, softcap;
  Sizes sizes;
  int left, right;            // the band
  const Span* keys_of_query;  // these three for packed sequences
  const Span* queries_of_key;
  const int* sequence_of;  // each query's, then each key's
  View mask;
  float* key_bias;  // a key mask as [line][tiles * keys a tile]: -inf for a hidden key and past the last one
  TileMap map;
  Dropout dropout;
  const unsigned long long* dropout_seed;
};

/// The largest squared lengths of a query and of a key that one block has seen.
struct Norms {
  float query, key;
};

struct MeasureNormsParams {
  View query, key;
  Sizes sizes;
  Norms* norms;  // one for each block
};

struct MapMaskParams {
  Scoring scoring;
  int heads, lines;             // lines: for each batch and head; heads: 1 if the mask is broadcast over them
  int tile_queries, tile_keys;  // for a key mask, one query
  bool along_queries;
  const Norms* norms;  // if not null, a key whose bias leaves it no weight counts as hidden
  int norm_count;
  float* row_tops;  // with norms and a dense mask: [batch][heads][queries]
};

struct FindSpansParams {
  Scoring scoring;
  const int* query_starts;
  const int* key_starts;
  int sequences;
  Span* spans;  // the queries', then the keys'
  int* sequence_of;
};

struct RepackParams {
  View source;
  void* destination;  // contiguous, with `padded_channels` a row
  i64 rows;
  int heads, tokens, channels, padded_channels;
};

/// Vectors for each batch entry or packed sequence and each key head, padded to a multiple of 8 channels.
struct Centres {
  float* key;
  float* value;        // these two for FP8
  float* value_reach;  // the largest distance of a visible value from its centre
};

/// One channel of some visible keys or values. Their mean is sum / weight.
struct alignas(16) Survey {
  float sum, weight, low, high;
};

struct FindCentresParams {
  View key, value;
  Scoring scoring;
  const int* key_starts;
  int sequences;
  Centres centres;
  Survey* key_surveys;  // these two are [rows][parts][channels]
  Survey* value_surveys;
  int rows, parts;
};

/// The pairs of bytes in a row of int8 queries or keys.
constexpr int quantised_pairs(int head_size) { return (head_size + 31) / 32 * 16; }

struct QuantisedRows {
  View bytes;
  float* scales;  // [batch][heads][pitch], with zeros past the last token
  int pitch;
};

/// See quantised.cuh.
struct Quantised {
  QuantisedRows query, key;
  float* lse_shift;  // for each query: scale * query . centre
};

/// The 8-bit backward reads keys that are centred and multiplied by this, so that they cannot overflow float16.
constexpr float kCentredKeyFactor = 0.5f;

struct QuantiseRowsParams {
  View query, key, centred_key;
  Scoring scoring;
  const float* key_centres;
  Quantised quantised;
  unsigned query_blocks;
};

struct QuantiseValuesParams {
  View value;
  View result;  // with axes (batch and head, tile, channel, pair of keys)
  int tiles;
  Scoring scoring;
  Centres centres;
};

/// A job is one tile of queries under one head. In 8 bits, the inputs are the quantised ones.
struct ForwardParams {
  View query, key, value, output;
  float* lse;
  float* lse_residual;
  Scoring scoring;
  Divisor query_tiles, heads;
  Quantised quantised;
  Centres centres;
};

/// A persistent block takes every gridDim.x-th ticket. The first `whole_jobs` jobs have one ticket each. Those of the
/// last wave have `shares`, whose blocks share out the job's warpgroups.
struct Tickets {
  unsigned count, whole_jobs;
  Divisor shares;

  unsigned job(unsigned ticket) const {
    const unsigned whole = ticket < whole_jobs ? ticket : whole_jobs;
    return whole + shares.quotient(ticket - whole);
  }
  bool includes(unsigned ticket, int warpgroup) const {
    return ticket < whole_jobs || shares.remainder(ticket - whole_jobs) == shares.remainder(warpgroup);
  }
};

struct TmaForwardParams : ForwardParams {
  Tickets tickets;
  TensorMap query_map, key_map, value_map;
};

/// The queries that one RowStatistics covers.
constexpr int kStatisticsRows = 64;

/// What the backward needs to know about its queries. With lse2 = +inf a row gets no weight at all.
struct alignas(16) RowStatistics {
  float lse2[kStatisticsRows];   // the log-sum-exp, in base 2
  float delta[kStatisticsRows];  // sum(grad_output * output) - grad_lse
  float lse[kStatisticsRows];    // the log-sum-exp again, unrounded, as lse + residual2 * ln(2)
  float residual2[kStatisticsRows];
  int extreme;  // whether some lse is so large that lse2 is too coarse
};

/// A unit is one tile of keys under one query head. The first `whole_units` are one job each, which writes its key and
/// value gradients. Each later one is cut along the queries into `parts` jobs, which add theirs into float32 sums.
struct BackwardSchedule {
  int key_tiles;
  int units, whole_units, parts;
  int copies;             // of the key and value sums: in deterministic mode, one for each job that adds to them
  int interleaved_heads;  // where jobs are ordered
};

constexpr int kTeamCounters = 2;

/// See mma/team.cuh.
struct TeamBuffers {
  int* counters;
  void* memory;
  unsigned places;  // the teams that the memory serves at once
};

/// The memory that the backward's three kernels share. The sums are made of sums.cuh's slabs.
struct BackwardBuffers {
  RowStatistics* statistics;  // [batch][heads][row_blocks]
  int row_blocks;
  float* query_sums;
  float* row_sums;  // to centre the keys in exact mode: each query's sum of dS, as it was rounded
  float* key_sums;
  float* value_sums;
  i64 summed_queries, summed_keys;  // the rows that these have, in one copy
  int* counters;                    // the next job, then ordering.cuh's, then the teams'
  i64 counter_count;
  TeamBuffers teams;
};

struct BackwardParams {
  View query, key, value, output, grad_output;
  const float* lse;
  const float* lse_residual;
  const float* grad_lse;
  View grad_query, grad_key, grad_value, grad_mask;
  i64 grad_mask_size;
  Scoring scoring;
  BackwardSchedule schedule;
  BackwardBuffers buffers;
  Quantised quantised;
  const float* key_centres;
  bool statistics_wait;  // whether they are made from what the call's earlier kernels write
};

struct TmaBackwardParams : BackwardParams {
  TensorMap query_map, key_map, value_map, grad_output_map, query_bytes_map, key_bytes_map;
};

/// The swizzle of a transposed tile of FP8 values on sm_90.
constexpr int float8_swizzle(int tile_keys) { return tile_keys % 128 == 0 ? 128 : tile_keys % 64 == 0 ? 64 : 32; }

/// The shared memory that a block may use on sm_90.
constexpr int kHopperSharedBytes = 227 * 1024;

}  // namespace anyattn::kernels
