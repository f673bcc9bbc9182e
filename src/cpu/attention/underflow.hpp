// Finds where an additive mask's very low entries, such as -10000 and the lowest finite number, act just like -inf:
// where they lie an `underflow_gap` below an entry that the same query sees.
#pragma once

#include <cstring>

#include "core/executor.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

/// The bits of the highest entry of this dtype that is at most `bias`, which must be -1 or less. Entries are compared
/// as unsigned integers, where negative numbers rise as they fall: an entry lies above `bias` if its bits are below
/// these.
uint32_t entry_at_most(DType dtype, float bias);

/// The bits of one entry of a mask.
inline uint32_t entry_at(const Tensor& mask, int64_t batch, int64_t head, int64_t query, int64_t key) {
  const std::byte* entry = mask.row(batch, head, query) + key * mask.strides[3] * size_of(mask.dtype);
  const auto read = [&](auto bits) {
    std::memcpy(&bits, entry, sizeof bits);
    return uint32_t{bits};
  };
  return mask.dtype == DType::boolean   ? read(uint8_t{})
         : mask.dtype == DType::float32 ? read(uint32_t{})
                                        : read(uint16_t{});
}

/// Gives CpuTiling::hiding_entries, which lives in the workspace.
const uint32_t* find_hiding_entries(const CpuTiling& tiling, const Executor& executor, Workspace& workspace,
                                    bool measure_only);

}  // namespace anyattn::cpu
