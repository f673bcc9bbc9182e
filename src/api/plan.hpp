// Chooses the back end and the precision of a problem.
#pragma once

#include <string>

#include "anyattn/anyattn.h"
#include "attention/backend.hpp"

namespace anyattn {

struct Plan {
  anyattn_backend id;
  const Backend* backend;  // null for `sliced`, which the framework runs
};

/// Takes the first back end that accepts the problem, or throws if `requested` names one that does not. Sets the
/// problem's precision to the one to use. If `reasons` is given, it receives why, one reason a line.
Plan make_plan(Problem& problem, int requested, int architecture, std::string* reasons = nullptr);

}  // namespace anyattn
