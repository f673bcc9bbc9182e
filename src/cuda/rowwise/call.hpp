// Runs a row-wise pass on a GPU.
#pragma once

#include <string>

#include "core/context.hpp"
#include "rowwise/problem.hpp"

namespace anyattn::cuda {

/// Gives the size of its workspace.
size_t run_rows(const rowwise::Problem& problem, const Context& context);

/// Gives the compiler's report.
std::string compile_rows(const rowwise::Problem& problem, int architecture);

}  // namespace anyattn::cuda
