// The tensors that a main kernel reads in place of the caller's, in the 8-bit precisions.
#pragma once

#include "cuda/attention/prepared_centres.hpp"

namespace anyattn::cuda {

/// Tensors of bytes count pairs of them, as float16. Those that a call has no use for are absent.
class QuantisedInputs {
 public:
  QuantisedInputs(const Problem& problem, const Tiling& tiling, Pass pass, bool with_lse, Workspace& workspace);

  /// The kernels that `fill` launches.
  static std::vector<Kernel> kernels_for(const Problem& problem, const Tiling& tiling, Pass pass);
  void fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key, const Tensor& value,
            const kernels::Scoring& scoring, const kernels::Centres& centres) const;

  const kernels::Quantised& params() const { return params_; }
  const Tensor& query_bytes() const { return query_bytes_; }
  const Tensor& key_bytes() const { return key_bytes_; }
  const Tensor& value_bytes() const { return value_bytes_; }
  const Tensor& centred_key() const { return centred_key_; }

 private:
  const Problem& problem_;
  const Tiling& tiling_;
  Pass pass_;
  Tensor query_bytes_, key_bytes_, value_bytes_, centred_key_;
  kernels::Quantised params_{};
};

}  // namespace anyattn::cuda
