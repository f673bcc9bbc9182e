// Chooses the back end of a problem.
#pragma once

#include <string>

#include "anyattn/anyattn.h"
#include "core/backend.hpp"

namespace anyattn {

struct Plan {
  anyattn_backend id;
  const Backend* backend;  // null for `sliced`, which the framework runs
  Precision precision;
};

/// Takes the first back end that accepts the problem, or throws if `requested` names one that does not. If `reasons`
/// is given, it receives why, one reason a line.
Plan make_plan(const Problem& problem, int requested, int architecture, std::string* reasons = nullptr);

}  // namespace anyattn
