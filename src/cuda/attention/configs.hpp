// The parts that the attention kernels' Configs are made of. They hold sizes of heads and tiles and which options are
// on, but never a length or a batch size.
#pragma once

#include "attention/problem.hpp"
#include "cuda/attention/mask_forms.hpp"
#include "cuda/kernels/attention/params.hpp"
#include "cuda/runtime/config.hpp"

namespace anyattn::cuda {

ANYATTN_CONFIG(HeadConfig, ANYATTN_HEAD_FIELDS);
ANYATTN_CONFIG(MaskConfig, ANYATTN_MASK_FIELDS);
ANYATTN_CONFIG(ScoreConfig, ANYATTN_SCORE_FIELDS);
ANYATTN_CONFIG(ResidualConfig, ANYATTN_RESIDUAL_FIELDS);
ANYATTN_CONFIG(TileConfig, ANYATTN_TILE_FIELDS);
ANYATTN_CONFIG(PrecisionConfig, ANYATTN_PRECISION_FIELDS);

/// What inputs are prepared for. The last is a part of the backward; see quantised_grad_weights.hpp.
enum class Pass { forward, backward, grad_weights };

inline bool uses_int8(const Problem& problem) { return problem.precision != Precision::exact; }
inline bool uses_float8(const Problem& problem, Pass pass) {
  return problem.precision == Precision::int8_fp8 && pass == Pass::forward;
}

/// In FP8 the output is too coarse for its residual to be of use.
inline bool takes_residual(const Problem& problem) {
  return problem.dtype() != DType::float32 && problem.precision != Precision::int8_fp8;
}

/// Tensor cores round sums towards zero. Over so many keys, that would show in a float16 output.
inline bool has_long_rows(const Problem& problem) {
  return problem.dtype() == DType::float16 && !uses_int8(problem) && problem.keys > 65536;
}

/// Whether the backward centres the keys with sampled_centre.cuh.
inline bool samples_centres(const Problem& problem) { return problem.centre_keys && !uses_int8(problem); }

/// The larger of the two head sizes, by which tiles are chosen.
inline int64_t width_of(const Problem& problem) { return std::max(problem.head_size, problem.value_size); }

inline HeadConfig head_config(const Problem& problem) {
  return {problem.dtype(), int(problem.head_size), int(problem.value_size)};
}

inline PrecisionConfig precision_config(const Problem& problem, Pass pass) {
  return {uses_int8(problem), uses_float8(problem, pass)};
}

/// For kernels that read the caller's own mask, under any band.
inline MaskConfig raw_mask_config(const Problem& problem) {
  const Visibility& visibility = problem.visibility;
  return {.key_mask = problem.has_mask(MaskKind::key),
          .dense_mask = problem.has_mask(MaskKind::dense) || visibility.blocks,
          .mask_element = visibility.mask.present() ? visibility.mask.dtype : DType::boolean,
          .bit_tiles = has_bit_tiles(problem),
          .packed = visibility.packing.has_value(),
          .banded = true,
          .block_mask = visibility.blocks.has_value(),
          .whole_blocks = false};
}

}  // namespace anyattn::cuda
