// A validated pass of a row-wise operator.
#pragma once

#include <array>

#include "anyattn/anyattn.h"
#include "core/tensor.hpp"

namespace anyattn::rowwise {

/// Holds just the tensors that the pass touches. A broadcast axis has the stride 0.
struct Operand {
  Tensor value, gradient;

  bool present() const { return value.present() || gradient.present(); }
  const Tensor& either() const { return value.present() ? value : gradient; }
};

/// The operands, in the C ABI's order.
enum Role : size_t { kX, kY, kGate, kWeight, kBias, kScale, kShift, kCos, kSin, kSum, kOutput, kRoles };

struct Problem {
  anyattn_operation operation;
  bool backward;
  int norm, activation;
  bool halves;
  float eps, weight_offset;
  Device device;
  int64_t batch, heads, tokens, channels;
  std::array<Operand, kRoles> operands;  // in a backward, x's value is what was normalised

  const Operand& operator[](size_t role) const { return operands[role]; }
};

/// Without `has_data` the addresses are not checked.
Problem validate(const anyattn_rowwise& raw, bool has_data);

}  // namespace anyattn::rowwise
