// The arguments and Config fields of the forward-mode kernels.
#pragma once

#include "attention/params.hpp"

#define ANYATTN_JVP_FIELDS(X)                                       \
  X(bool, tangent_query, true) /* whether each of these is given */ \
  X(bool, tangent_key, true)                                        \
  X(bool, tangent_value, true)                                      \
  X(int, bias_stages, 0) /* always 0: an additive dense mask is read in place */

#define ANYATTN_HOPPER_JVP_FIELDS(X)                        \
  X(int, warpgroups, 1) /* consumers, of 64 queries each */ \
  X(int, keys, 128)                                         \
  X(int, swizzle, 64)

namespace anyattn::kernels {

/// What the first launch finds for a query: dlse, and a number whose sum over a work tile is positive if that needs the
/// second launch.
struct JvpTrial {
  float mean, excess;
};

/// The forward's results are only read.
struct JvpParams : ForwardParams {
  View tangent_query, tangent_key, tangent_value, tangent_output;
  float* tangent_lse;
  JvpTrial* trials;  // null where there is no second launch
  bool repeats;      // whether this is that one
};

struct TmaJvpParams : JvpParams {
  TensorMap query_map, key_map, value_map, tangent_query_map, tangent_key_map, tangent_value_map;
};

}  // namespace anyattn::kernels
