// Every check on a caller's arguments. Each error names the argument and its value.
#pragma once

#include "anyattn/anyattn.h"
#include "attention/jvp.hpp"
#include "attention/problem.hpp"

namespace anyattn {

/// Checks all but the data pointers, which planning does not need.
Problem validate(const anyattn_problem& raw);

/// Reads the offsets of packed sequences and any block lists, if they are on the CPU. On a GPU that would wait.
void check_offsets(const Problem& problem);

/// These also check the data pointers, the problem's included.
ForwardTensors validate(const Problem& problem, const anyattn_forward_tensors& raw);
BackwardTensors validate(const Problem& problem, const anyattn_backward_tensors& raw);
JvpTensors validate(const Problem& problem, const anyattn_jvp_tensors& raw);

/// Checks only the tangents of the inputs, and not their data pointers.
Tangents read_tangents(const Problem& problem, const anyattn_jvp_tensors& raw);

}  // namespace anyattn
