// The centres of the keys and values, for the calls that subtract them.
#pragma once

#include "cuda/prepared_mask.hpp"

namespace anyattn::cuda {

class PreparedCentres {
 public:
  PreparedCentres(const Problem& problem, Pass pass, Workspace& workspace);

  static bool needed(const Problem& problem, Pass pass);
  static Kernel kernel(const Problem& problem, Pass pass);
  void fill(Launcher& launcher, const AlignedInput& key, const AlignedInput& value, const PreparedMask& mask) const;

  const kernels::Centres& centres() const { return centres_; }

 private:
  const Problem& problem_;
  Pass pass_;
  int64_t rows_;
  kernels::Centres centres_{};
};

}  // namespace anyattn::cuda
