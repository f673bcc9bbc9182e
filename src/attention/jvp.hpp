// The tensors of a forward-mode derivative. Only validate.hpp makes these.
#pragma once

#include "attention/problem.hpp"

namespace anyattn {

/// At least one is present. An absent one is zero.
struct Tangents {
  Tensor query, key, value;
};

struct JvpTensors {
  ForwardTensors forward;  // only read; it has the lse, and in 16 bits the output's residual
  Tangents tangents;
  Tensor tangent_output;
  float* tangent_lse = nullptr;  // optional
};

}  // namespace anyattn
