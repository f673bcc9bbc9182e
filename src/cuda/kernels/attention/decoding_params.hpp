// The arguments and Config fields of decoding.cuh.
#pragma once

#include "attention/params.hpp"

#define ANYATTN_DECODING_FIELDS(X)                \
  X(int, rows, 8)   /* of a work tile: 8 or 16 */ \
  X(int, blocks, 1) /* of kDecodingWarps, that a multiprocessor has registers for */

namespace anyattn::kernels {

constexpr int kDecodingWarps = 8;  // the most in a block
constexpr int kDecodingKeys = 16;  // in a warp's step

/// A key head's rows are the queries of its first query head, then those of the next.
struct DecodingParams {
  Divisor row_tiles, key_heads, queries;
  int group, rows;
  int keys;         // that the band lets any query see
  int left, right;  // the band
  float scale, softcap;
  View query, key, value, mask;
  CombineParams results;
};

/// What each warp leaves in shared memory for a row.
constexpr int decoding_row_bytes(int value_size) { return int(sizeof(PartialRow)) + (value_size + 7) / 8 * 32; }

}  // namespace anyattn::kernels
