// The tuning of the forward-mode kernel by mma.sync, and the size of its tiles.
#pragma once

#include "attention/mma/params.hpp"

#define ANYATTN_MMA_JVP_FIELDS(X)           \
  X(int, warps, 4) /* of 16 queries each */ \
  X(int, keys, 128)                         \
  X(int, stages, 1)

namespace anyattn::kernels::mma {

/// Each input's tile has its tangent's beside it.
constexpr int jvp_shared_bytes(int queries, int keys, int stages, int head_size, int value_size, int element_bytes) {
  const int key_row = row_bytes(split_width(head_size, 1), element_bytes);
  return 2 * (queries * key_row + stages * keys * (key_row + row_bytes(split_width(value_size, 1), element_bytes)));
}

}  // namespace anyattn::kernels::mma
