// The forward-mode derivative on the CUDA back ends.
#pragma once

#include <optional>
#include <string>

#include "attention/jvp.hpp"
#include "core/context.hpp"

namespace anyattn::cuda {

/// For a problem whose forward `backend` takes. `architecture` is as for a Backend.
class Jvp {
 public:
  Jvp(const Problem& problem, anyattn_backend backend, int architecture)
      : problem_(problem), backend_(backend), architecture_(architecture) {}

  /// These three are as a Backend's.
  std::optional<std::string> refusal() const;
  std::string compile(const Tangents& given) const;
  size_t run(const JvpTensors& tensors, const Context& context) const;

 private:
  const Problem& problem_;
  anyattn_backend backend_;
  int architecture_;
};

}  // namespace anyattn::cuda
