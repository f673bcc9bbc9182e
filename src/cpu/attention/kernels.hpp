// What each instruction set provides: operations on one tile. The loops over tiles are compiled once and call these.
//
// The files in targets/ include this one and are compiled with their own instruction-set flags. They must emit no
// function that another file could emit too, because the linker keeps only one copy and might keep the AVX-512 one. So
// the structs here are plain data, and kernels/ and simd/ hold only static functions and templates over a target's
// private type, and call no inline function of the core or the standard library.
#pragma once

#include <cstdint>

#include "core/tensor.hpp"

namespace anyattn::cpu {

/// A rectangle of the caller's memory: tokens by channels, or a mask's queries by keys. Strides count elements.
struct Block {
  void* data;
  DType dtype;
  int64_t row_stride, column_stride;
  int rows, columns;
};

/// A matrix of 32-bit words in the workspace. A word is one float or, in a product's operands, may be two bf16 values
/// that are neighbours along the summed axis. Rows are aligned to 64 bytes.
struct Matrix {
  float* data;
  int64_t stride;
};

/// A tile's rows of `output_residual`; see kernels/residual.hpp.
struct Residual {
  uint8_t* data;
  int64_t pitch;
};
constexpr uint8_t kNoResidual = 128;

/// Kernels may touch a Matrix up to the next multiple of this many rows and words.
constexpr int kPadding = 16;
constexpr int kMaxTile = 256;
constexpr int kMaxHeadSize = 512;

/// How to pack a Block as an operand of `multiply`.
struct OperandForm {
  bool sum_over_tokens;  // else over channels
  bool transposed;       // channels index the rows of the result
  bool finite;           // write 0 for NaN and infinity; only with sum_over_tokens
  const float* centre;   // if not null, subtracted from each token; only with sum_over_tokens
};

// The four forms of a product's operand.
constexpr OperandForm kLeftOverChannels{.sum_over_tokens = false, .transposed = false, .finite = false};
constexpr OperandForm kRightOverChannels{.sum_over_tokens = false, .transposed = true, .finite = false};
constexpr OperandForm kLeftOverTokens{.sum_over_tokens = true, .transposed = true, .finite = false};
constexpr OperandForm kRightOverTokens{.sum_over_tokens = true, .transposed = false, .finite = false};

/// Scores, with a row for each key and a column for each query: the softmax then needs no sum across a vector.
struct Scores {
  Matrix values;
  int keys;
  int lanes;        // queries, rounded up to Kernels::lane_step
  float scale;      // the factor that `values` still lack
  Matrix dropout;   // each weight's factor, in rows that need not be aligned; null without dropout
  bool normalised;  // whether `values` already hold the probabilities
};

/// Dropout is drawn in aligned squares of this many queries and keys.
constexpr int kDrawSide = 16;

/// A tile's share of what attention/dropout.hpp defines.
struct Draws {
  uint64_t seed, matrix;
  uint32_t first_query, first_key;  // multiples of kDrawSide
  uint32_t threshold;
  float factor;
};

/// The softmax of a tile of queries over the keys seen so far.
struct SoftmaxState {
  float* maximum;      // starts at the lowest finite float, so that subtracting it from -inf gives no NaN
  float* sum;          // of exp(score - maximum)
  float* rounded_sum;  // if not null, that of the weights as a product of pairs rounds them; never with dropout
  Matrix output;       // channels by queries, not yet divided by the sum
  int channels;
};

/// What the backward knows of each query: probability = exp(score - lse) * correction.
struct RowTerms {
  float* lse;
  float* correction;
  float* delta;  // see rows.hpp; less the gradient of the lse
  float* mean;   // where scores are `normalised`, a further part of delta
};

/// The rows of a Matrix of sums over the keys, with a column for each query: of dS, of dS before the soft cap's slopes,
/// and of the probabilities times those slopes.
enum RowSum : int { kGradientSum, kUncappedSum, kSlopeSum, kRowSums };

/// Rows of the caller's tensors that will be packed or stored next. A product fetches them into the cache as it runs,
/// last span first. The processor does not foresee them, as the rows of one head lie far apart.
struct Lookahead {
  static constexpr int kCapacity = 4;
  struct Span {
    const std::byte* data;
    int64_t stride;
    int rows, bytes;
  };
  Span spans[kCapacity];
  int count;
};

struct Kernels {
  const char* arithmetic;    // for `explain`
  int query_tile, key_tile;  // the most tokens in a tile
  int lane_step;
  int values_per_word;

  /// Bracket a thread's calls of `multiply`.
  void (*enter)();
  void (*leave)();

  void (*pack)(const Block& from, OperandForm form, Matrix to);
  /// to = factor * from, or its transpose.
  void (*store)(Matrix from, bool transposed, float factor, const Block& to);
  /// For each element below `limit` in magnitude, adds weight * value to its channel's sum and `weight` to its
  /// channel's weight. Returns the largest such magnitude.
  float (*add_tokens)(const Block& tokens, float weight, float limit, float* sums, float* weights);
  /// Stores how far the transpose of `from`, with each column times its factor, lies from `output`.
  void (*store_residual)(Matrix from, const float* factors, const Block& output, Residual to);
  /// Adds the dot product of each token's residual with its gradient to `sums`.
  void (*add_residual_dots)(float* sums, const Block& output, Residual residual, const Block& gradient);

  /// result (+)= left (rows x depth) * right (depth x columns).
  void (*multiply)(Matrix result, Matrix left, Matrix right, int rows, int columns, int depth, bool accumulate,
                   Lookahead& lookahead);
  /// The dot product of each column of `a` with the same column of `b`. It sums in the order of the vector
  /// product, so that a query with one visible key gets a gradient of exactly 0.
  void (*column_dots)(float* result, Matrix a, Matrix b, int columns, int depth);
  /// Divides each column by its divisor, and clears it if that is 0.
  void (*divide_columns)(Matrix matrix, int rows, int columns, const float* divisors);

  /// These three apply the pending scale, and set it to 1. `slopes`, if not null, receives the cap's derivative.
  void (*apply_scale)(Scores& scores);
  void (*apply_softcap)(Scores& scores, float softcap, float* slopes);
  void (*apply_mask)(Scores& scores, const Block& mask);
  /// Fills whole squares of `factors`, which is laid out like the scores.
  void (*draw_dropout)(Draws draws, int keys, int lanes, Matrix factors);

  /// Adds a tile of scores, whose scale must be positive, to the state's maximum and sum, and rescales its output.
  /// Overwrites the scores with their weights after dropout, as a right operand.
  void (*online_softmax)(const Scores& scores, const SoftmaxState& state);
  /// Overwrites the scores with probabilities. Gives each query's total of them, and the mean of its `gradients`
  /// under them, whose rounding error becomes its delta.
  void (*average_gradients)(Scores& scores, Matrix gradients, const RowTerms& terms, float* totals);
  /// Overwrites the scores with probabilities, and `gradients` (those of the probabilities) with those of the scores,
  /// both as left operands. Returns the latter as a right operand too, for which it may use `spare`. Adds to `row_sums`
  /// unless that is null.
  Matrix (*softmax_gradient)(const Scores& scores, Matrix gradients, const RowTerms& terms, const float* slopes,
                             Matrix row_sums, Matrix spare);
  /// Like softmax_gradient, but gives the gradients of the masked scores, and always as floats.
  void (*mask_gradient)(const Scores& scores, Matrix gradients, const RowTerms& terms);
};

constexpr int kBytesPerWord = 4;
constexpr int kMaxByteChannels = 256;
constexpr int kRowsAfterBytes = 2;

/// A product in 8 bits, which serves beside any Kernels of the same vector width. V dO^T takes the same form as K Q^T:
///   query . (key - centre) = query's scale * key's scale * (query's bytes . key's bytes)
/// Both operands have a column for each token: its words of bytes, its scale and, for a key, where its sums start.
struct ByteKernels {
  const char* name;  // for `explain`

  /// `centre_dots`, if not null, receives each query's dot product with the centre.
  void (*quantise_queries)(const Block& from, int lanes, const float* centre, Matrix to, float* centre_dots);
  void (*quantise_keys)(const Block& from, const float* centre, Matrix to);
  /// The dot product of each token, centred but not rounded, with the quantised query in its column.
  void (*dots_with_queries)(float* result, const Block& from, const float* centre, Matrix queries);
  /// The result is floats, with a row for each key.
  void (*multiply)(Matrix result, Matrix keys, Matrix queries, int rows, int columns, int depth, Lookahead& lookahead);
};

// One for each file in targets/.
extern const Kernels kScalarKernels, kAvx2Kernels, kAvx512Kernels, kAvx512Bf16Kernels, kAmxKernels;
extern const Kernels kNeonKernels, kNeonBf16Kernels;
extern const ByteKernels kAvx2ByteKernels, kAvx512ByteKernels, kNeonByteKernels;

}  // namespace anyattn::cpu
