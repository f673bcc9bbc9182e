// The arguments of every kernel. Both the host compiler and NVRTC read this file, so it includes nothing.
#pragma once

namespace anyattn::kernels {

using i64 = long long;

/// A CUtensorMap.
struct alignas(64) TensorMap {
  unsigned char opaque[128];
};

/// A view with axes (batch, heads, tokens, channels). Strides count elements.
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

/// A mask that is the same for every query, as scan_key_mask.cuh rewrites it. It has one row for each batch and head
/// that it is not broadcast over.
struct KeyMask {
  float* bias;     // [row][tiles * keys a tile]: -inf for a hidden key and past the last one
  int* next_tile;  // [row][tiles + 1]: 2 * (first tile from here on with a visible key) + (that tile needs masking)
  int tiles;
  int batch_stride, head_stride;  // in rows
};

struct ScanKeyMaskParams {
  View source;
  KeyMask mask;
  int heads, keys, tile_keys;  // heads: rows for each batch
};

struct RepackParams {
  View source;
  void* destination;  // contiguous, with `padded_channels` a row
  i64 rows;
  int heads, tokens, channels, padded_channels;
};

struct ForwardParams {
  TensorMap query, key, value;
  View output;
  float* lse;
  float* lse_residual;
  KeyMask mask;
  Sizes sizes;
  float scale;
  unsigned jobs;
  Divisor query_tiles, heads;
};

/// The queries in a tile of the backward.
constexpr int kBackwardQueries = 64;

/// What the backward needs to know about a tile of queries. With lse2 = +inf a row gets no weight at all.
struct alignas(16) RowStatistics {
  float lse2[kBackwardQueries];       // the log-sum-exp, in base 2
  float delta[kBackwardQueries];      // sum(grad_output * output) - grad_lse
  float lse[kBackwardQueries];        // the log-sum-exp again, unrounded, as lse + residual2 * ln(2)
  float residual2[kBackwardQueries];  //
  int extreme;                        // whether some lse is so large that lse2 is too coarse
};

/// A unit is one tile of keys under one query head. The first `whole_units` are one job each, which writes its key and
/// value gradients. Each later one is cut along the queries into `parts` jobs, which add theirs into float32 sums.
struct BackwardSchedule {
  int key_tiles, query_tiles;
  int units, whole_units, parts;
};

/// Shared by the three kernels of the backward. The sums are laid out as fragment.cuh's SumSlab describes.
struct BackwardBuffers {
  RowStatistics* statistics;  // [batch][heads][query_tiles]
  float* query_sums;
  float* key_sums;
  float* value_sums;
  i64 summed_queries, summed_keys;  // the rows that these have
  int* next_job;
};

struct PrepareBackwardParams {
  View output, grad_output;
  const float* lse;
  const float* lse_residual;
  const float* grad_lse;
  BackwardBuffers buffers;
  BackwardSchedule schedule;
  Sizes sizes;
};

struct Gradients {
  View query, key, value;
};

struct BackwardParams {
  TensorMap query, key, value, grad_output;
  Gradients gradients;
  BackwardBuffers buffers;
  BackwardSchedule schedule;
  KeyMask mask;
  Sizes sizes;
  float scale;
};

struct FinishBackwardParams {
  Gradients gradients;
  BackwardBuffers buffers;
  BackwardSchedule schedule;
  Sizes sizes;
  float scale;
};

/// The shared memory that a block may use on sm_90.
constexpr int kHopperSharedBytes = 227 * 1024;

}  // namespace anyattn::kernels
