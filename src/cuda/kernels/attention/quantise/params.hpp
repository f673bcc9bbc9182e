// The arguments and Config fields of centring and of the 8-bit precisions.
#pragma once

#include "attention/visibility/params.hpp"

#define ANYATTN_PRECISION_FIELDS(X)      \
  X(bool, int8, false)   /* for Q K^T */ \
  X(bool, float8, false) /* for P V */

#define ANYATTN_QUANTISE_VALUES_FIELDS(X) X(int, tile_keys, 128)

namespace anyattn::kernels {

/// Vectors for each batch entry or packed sequence and each key head, padded to a multiple of 8 channels.
struct Centres {
  float* key;
  float* value;        // these two for FP8
  float* value_reach;  // the largest distance of a visible value from its centre
};

/// See sampled_centre.cuh.
constexpr int kCentreSamples = 64, kCentreChannels = 64;

/// One channel of some visible keys or values. Their mean is sum / weight.
struct alignas(16) ColumnStats {
  float sum, weight, low, high;
};

struct FindCentresParams {
  View key, value;
  Scoring scoring;
  Centres centres;
  ColumnStats* key_stats;  // these two are [rows][parts][channels]
  ColumnStats* value_stats;
  int rows, parts;
};

/// The pairs of bytes in a row of int8 queries or keys.
constexpr int quantised_pairs(int head_size) { return (head_size + 31) / 32 * 16; }

struct QuantisedRows {
  View bytes;
  float* scales;  // [batch][heads][pitch], with zeros past the last token
  int pitch;
};

/// Aligned runs of this many keys share one scale where that costs little accuracy.
constexpr int kRunKeys = 64;

/// See quantised.cuh.
struct Quantised {
  QuantisedRows query, key;
  float* run_scales;  // [batch][heads][key.pitch / kRunKeys]: the shared scale, or 0 where the keys keep their own
  float* lse_shift;   // for each query: scale * query . centre
};

/// Centred keys are multiplied by this, so that they cannot overflow.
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

}  // namespace anyattn::kernels
