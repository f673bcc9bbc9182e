// The tensors that a main kernel reads in place of the caller's, in the 8-bit precisions. Tensors of bytes count pairs
// of them, as float16.
#pragma once

#include "cuda/prepared_centres.hpp"

namespace anyattn::cuda {

/// The int8 operands of Q K^T, or of dO V^T with dO as the queries and V as the keys.
class QuantisedPair {
 public:
  struct Wanted {
    bool bytes, shift, centred_key;
  };

  QuantisedPair(const Problem& problem, int64_t width, const Tiling& tiling, const Wanted& wanted,
                Workspace& workspace);

  static Kernel kernel(const Problem& problem, int64_t width);
  /// Each query's shift is `shift_scale` times its product with the centre.
  void fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key, const PreparedMask& mask,
            const float* centres, float shift_scale) const;

  /// Those that are not wanted are absent.
  const Tensor& query_bytes() const { return query_bytes_; }
  const Tensor& key_bytes() const { return key_bytes_; }
  const Tensor& centred_key() const { return centred_key_; }
  const kernels::Quantised& params() const { return params_; }

 private:
  const Problem& problem_;
  int64_t width_;
  Tensor query_bytes_, key_bytes_, centred_key_;
  kernels::Quantised params_{};
};

/// The forward's values, if it uses FP8.
class Float8Values {
 public:
  Float8Values(const Problem& problem, const Tiling& tiling, Workspace& workspace);

  static Kernel kernel(const Problem& problem, const Tiling& tiling);
  void fill(Launcher& launcher, const AlignedInput& value, const PreparedMask& mask,
            const kernels::Centres& centres) const;

  const Tensor& bytes() const { return bytes_; }

 private:
  const Problem& problem_;
  const Tiling& tiling_;
  Tensor bytes_;
};

}  // namespace anyattn::cuda
