// Attention and its gradients, straight from their definitions.
#pragma once

#include "call.hpp"

namespace anyattn::test {

struct Results {
  Values output, lse, grad_query, grad_key, grad_value, grad_mask;
};

/// In float64.
Results exact_results(const TestCall& call);

/// As plain operations give them: float32 scores and sums, with every other tensor rounded to the call's dtype.
Results plain_results(const TestCall& call);

}  // namespace anyattn::test
