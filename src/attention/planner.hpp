// Chooses the back end and the precision of a problem.
#pragma once

#include <span>
#include <string>

#include "anyattn/anyattn.h"
#include "attention/backend.hpp"

namespace anyattn {

struct Candidate {
  anyattn_backend id;
  const char* name;
  DeviceType device;
  const Backend& (*backend)();
};

struct BackendChoice {
  anyattn_backend id;
  const Backend* backend;  // null for `sliced`, which the framework runs
};

/// Takes the first candidate that accepts the problem, or throws if `requested` names one that does not. Sets the
/// problem's precision to the one to use. If `reasons` is given, it receives why, one reason a line.
BackendChoice choose_backend(std::span<const Candidate> candidates, Problem& problem, int requested, int architecture,
                             std::string* reasons = nullptr);

}  // namespace anyattn
