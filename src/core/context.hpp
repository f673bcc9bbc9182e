// Where a call runs, and where its workspace comes from.
#pragma once

#include <cstddef>
#include <optional>

#include "anyattn/anyattn.h"
#include "core/error.hpp"
#include "core/executor.hpp"
#include "core/workspace.hpp"

namespace anyattn {

struct Context {
  anyattn_context given;
  bool measure_only;
  void* stream = given.stream;
  Executor executor{given.executor};

  /// The memory for a call that needs `bytes`, or none if the call is only to be measured. Ask once for each call.
  std::optional<Workspace> workspace(size_t bytes) const {
    if (measure_only) return std::nullopt;
    if (bytes == 0) return Workspace();
    const size_t provided = given.workspace != nullptr ? given.workspace_bytes : 0;
    if (bytes <= provided) return Workspace(given.workspace);
    if (given.allocate == nullptr) fail("the workspace has ", provided, " bytes but this call needs ", bytes);
    void* memory = given.allocate(given.allocator, bytes);
    if (memory == nullptr) fail<std::runtime_error>("allocate returned null for a workspace of ", bytes, " bytes");
    return Workspace(memory);
  }
};

}  // namespace anyattn
