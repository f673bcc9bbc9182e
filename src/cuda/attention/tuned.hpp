// Finds what `anyattn tune` measured for a call like this one.
#pragma once

#include "attention/problem.hpp"
#include "cuda/runtime/tuning.hpp"
#include "cuda/runtime/tuning_file.hpp"

namespace anyattn::cuda {

/// The stored call of the same kind whose sizes are nearest, if they are near. A kind of card has none.
const TunedCall* find_tuned(const char* backend, const Problem& problem, int architecture);

inline Choice forward_choice(const TunedCall* tuned) {
  return {"ANYATTN_TUNE_FORWARD", tuned != nullptr ? tuned->forward : 0};
}
inline Choice backward_choice(const TunedCall* tuned) {
  return {"ANYATTN_TUNE_BACKWARD", tuned != nullptr ? tuned->backward : 0};
}

/// Lines for `explain`, each after a line break. It takes the choices once the back end has made its offers.
std::string describe_tuning(const char* backend, const Problem& problem, int architecture, const Choice& forward,
                            const Choice& backward);

}  // namespace anyattn::cuda
