// The arguments and configs of the row-wise kernels.
#pragma once

#include "common/params.hpp"

// A chunk is eight channels. A thread holds `chunks` of each of `rows` tokens, and `resident` blocks fit an SM. With
// `aligned`, whole chunks are read and written at once.
#define ANYATTN_ROW_LAYOUT_FIELDS(X) \
  X(int, channels, 3072)             \
  X(int, heads, 1)                   \
  X(int, threads, 384)               \
  X(int, chunks, 1)                  \
  X(int, rows, 2)                    \
  X(int, tiles, 1) X(int, resident, 2) X(bool, prefetch, true) X(bool, aligned, true) X(bool, loops, true)

// Each `use` is a union of the bits below.
#define ANYATTN_OPERAND_FIELDS(X, name) X(DType, name##_dtype, DType::bfloat16) X(int, name##_use, 11)
#define ANYATTN_ROW_FIELDS(X) ANYATTN_OPERAND_FIELDS(X, x) ANYATTN_OPERAND_FIELDS(X, output) X(int, norm, 1)
#define ANYATTN_Y_FIELDS(X) ANYATTN_OPERAND_FIELDS(X, y)
#define ANYATTN_WEIGHT_FIELDS(X) ANYATTN_OPERAND_FIELDS(X, weight)
#define ANYATTN_BIAS_FIELDS(X) ANYATTN_OPERAND_FIELDS(X, bias)
#define ANYATTN_MODULATION_FIELDS(X) \
  ANYATTN_OPERAND_FIELDS(X, gate)    \
  ANYATTN_OPERAND_FIELDS(X, scale) ANYATTN_OPERAND_FIELDS(X, shift) ANYATTN_OPERAND_FIELDS(X, sum)
// `lanes` threads share a head, of which `turning` pairs rotate. Full tables have a value for each channel.
#define ANYATTN_ROPE_FIELDS(X)   \
  ANYATTN_OPERAND_FIELDS(X, cos) \
  ANYATTN_OPERAND_FIELDS(X, sin) X(int, lanes, 16) X(int, turning, 48) X(bool, halves, true) X(bool, full_tables, false)
#define ANYATTN_ACTIVATION_FIELDS(X) X(int, activation, 1)
#define ANYATTN_GROUP_FIELDS(X) X(int, phase, 2) X(bool, aligned, true)

namespace anyattn::kernels {

constexpr int kChunk = 8;
constexpr int kHasValue = 1, kPerToken = 2, kPerHead = 4, kHasGradient = 8;

// As in the C ABI.
constexpr int kNoNorm = 0, kLayerNorm = 1, kRmsNorm = 2, kTokenNorm = 3;
constexpr int kIdentity = 0, kGelu = 1, kGeluTanh = 2, kSilu = 3;

/// Where tokens share an operand, `gradient` holds float32 partial sums, and its batch axis counts the blocks.
struct RowOperand {
  View value, gradient;
};

struct RowParams {
  RowOperand x, y, gate, weight, bias, scale, shift, cos, sin, sum, output;
  int tokens, tokens_per_block, blocks_per_sample;
  float eps, weight_offset;
};

constexpr int kMoments = 0, kGradientSums = 1, kResults = 2;  // the phases of a group norm

/// Its views are (batch, groups, planes, length). The sums are (batch, segments, groups * planes).
struct GroupParams {
  static constexpr int kThreads = 128, kStep = 1024;

  RowOperand x, y, weight, bias, output;
  float *means, *squares, *weighted_sums, *weighted_dots, *grad_y, *grad_weight, *grad_bias;
  i64 sums_stride;
  unsigned groups, planes, segments, warps;
  int length, segment;
  float eps;
};

/// Each of the `results` rows of a gradient is the sum of `terms` rows of partial sums.
struct PartialSums {
  const float* partials;
  i64 result_stride, term_stride;
  int results, terms;
  void* gradient;
  i64 row_stride, channel_stride;
  bool is_float32, is_bfloat16;
};

struct AddPartialsParams {
  static constexpr int kMostSums = 5, kThreads = 512, kColumns = 32;

  PartialSums sums[kMostSums];
  int channels, column_blocks, most_results;
};

}  // namespace anyattn::kernels
