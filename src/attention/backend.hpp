// What a fused back end provides.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "attention/problem.hpp"
#include "core/context.hpp"

namespace anyattn {

/// Stateless. `architecture` is that of a CUDA card to plan for (90 for sm_90), or 0 for the tensors' own device. All
/// but `refusal` and `has_fp8` are called only with problems that it accepted.
class Backend {
 public:
  virtual ~Backend() = default;

  /// Why this back end cannot run the problem in just its precision, as a clause such as "it has no dropout".
  virtual std::optional<std::string> refusal(const Problem& problem, int architecture) const = 0;
  /// Whether the hardware multiplies in FP8. Where it does not, Precision::int8_fp8 means int8.
  virtual bool has_fp8(const Problem& /*problem*/, int /*architecture*/) const { return false; }
  /// Why the problem's 8-bit precision would be no faster than the next higher one. A forward and its backward must
  /// agree, so this never reads `needs_backward`.
  virtual std::optional<std::string> drawback(const Problem& problem, int architecture) const = 0;
  /// The kernels and tiles that it would use, one fact a line.
  virtual std::string describe(const Problem& problem, int architecture) const = 0;
  /// Compiles the problem's kernels, if it has any to compile, and returns the compiler's report.
  virtual std::string compile(const Problem& /*problem*/, int /*architecture*/) const { return {}; }

  /// These return the bytes of workspace that the call needs, and run it unless the context only measures.
  virtual size_t run(const Problem& problem, const ForwardTensors& tensors, const Context& context) const = 0;
  virtual size_t run(const Problem& problem, const BackwardTensors& tensors, const Context& context) const = 0;
};

}  // namespace anyattn
