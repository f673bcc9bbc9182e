// Finds where an additive mask's very low entries, such as -10000 and the lowest finite number, act just like -inf.
//
// Take a query that sees a key whose entry is at least -1024, and whose scores all lie within 2048 of 0. An entry of at
// most -8192 then leaves its key 3072 or more below that one, and its weight is exactly 0.
#pragma once

#include "core/executor.hpp"
#include "cpu/attention/tiling.hpp"

namespace anyattn::cpu {

/// The bits of some entries. As unsigned integers, negative numbers rise as they fall.
template <class Bits>
struct MaskLevels {
  Bits ordinary, low, hidden;  // -1024, -8192, -inf

  bool is_hidden_or_low(Bits entry) const { return Bits(entry - low) <= Bits(hidden - low); }
};

/// Calls body with the levels of an additive mask's dtype.
template <class Body>
auto with_levels(DType dtype, const Body& body) {
  if (dtype == DType::float16) return body(MaskLevels<uint16_t>{0xe400, 0xf000, 0xfc00});
  if (dtype == DType::bfloat16) return body(MaskLevels<uint16_t>{0xc480, 0xc600, 0xff80});
  return body(MaskLevels<uint32_t>{0xc4800000, 0xc6000000, 0xff800000});
}

/// Gives CpuTiling::low_entries_hide, which lives in the workspace.
const bool* find_where_low_entries_hide(const CpuTiling& tiling, const Executor& executor, Workspace& workspace,
                                        bool measure_only);

}  // namespace anyattn::cpu
