// The arguments and Config fields of centring and of the 8-bit precisions.
#pragma once

#include "attention/visibility/params.hpp"

#define ANYATTN_PRECISION_FIELDS(X)      \
  X(bool, int8, false)   /* for Q K^T */ \
  X(bool, float8, false) /* for P V */

#define ANYATTN_VALUE_RANGE_FIELDS(X) X(bool, narrow_values, false) /* scaled to kLargestNarrowValue */

#define ANYATTN_QUANTISE_VALUES_FIELDS(X) \
  X(int, tile_keys, 128)                  \
  X(bool, grad_weights, false) /* the queries, keys and values are dO, V and O */

namespace anyattn::kernels {

/// Vectors for each batch entry or packed sequence and each key head, padded to a multiple of 8 channels.
struct Centres {
  float* key;                  // numbers of the keys' dtype
  unsigned short* key_shifts;  // in 8 bits: those as PairCentre holds them
  float* value;                // the rest is for scaled values
  float* value_reach;          // no visible value lies further from its centre
  float* sampled_reach;        // what that was before the values were read
  int* out_of_reach;           // one flag: whether the two differ anywhere
};

/// A centre is drawn from one in this many keys.
constexpr int kKeysOfSample = 16;

/// See sampled_centre.cuh.
constexpr int kCentreSamples = 64, kCentreChannels = 64;

/// See find_centres.cuh.
constexpr int kFindThreads = 256, kFindChannels = 16;

struct FindCentresParams {
  View key, value;
  Scoring scoring;
  Centres centres;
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

/// See quantise_inputs.cuh and quantise_values.cuh.
constexpr int kQuantiseThreads = 2 * kRunKeys, kPatchKeys = 32, kPatchChannels = 64;

struct QuantiseParams {
  View query, key, value, centred_key;
  View value_bytes;  // in FP8 with axes (batch and head, tile, channel, pair of keys), else float16 rows
  Scoring scoring;
  Centres centres;
  Quantised quantised;
  unsigned key_blocks, query_blocks, value_patches;
  Divisor heads, key_heads;
  Divisor query_runs, key_runs, value_tiles;  // of a head
};

}  // namespace anyattn::kernels
