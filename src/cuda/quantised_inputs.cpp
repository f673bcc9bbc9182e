#include "cuda/quantised_inputs.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kQuantiseRows{"quantise_rows.cuh", "anyattn_quantise_rows"};
constexpr KernelFile kQuantiseValues{"quantise_values.cuh", "anyattn_quantise_values"};

constexpr int kRowsOfBlock = 64;

kernels::QuantisedRows take_scales(const Tensor& bytes, int64_t tile, Workspace& workspace) {
  const int64_t pitch = round_up(round_up(bytes.shape[2], tile), kRowsOfBlock);
  return {view_of(bytes), workspace.take<float>(bytes.shape[0] * bytes.shape[1] * pitch), int(pitch)};
}

}  // namespace

QuantisedPair::QuantisedPair(const Problem& problem, int64_t width, const Tiling& tiling, const Wanted& wanted,
                             Workspace& workspace)
    : problem_(problem), width_(width) {
  if (!wanted.bytes) return;
  const int64_t batch = problem.batch;
  const int64_t pairs = kernels::quantised_pairs(int(width));
  query_bytes_ = take_tensor(DType::float16, {batch, problem.heads, problem.queries, pairs}, workspace);
  key_bytes_ = take_tensor(DType::float16, {batch, problem.kv_heads, problem.keys, pairs}, workspace);
  params_ = {.query = take_scales(query_bytes_, 1, workspace),
             .key = take_scales(key_bytes_, tiling.tile_keys, workspace),
             .shift = wanted.shift ? workspace.take<float>(batch * problem.heads * problem.queries) : nullptr};
  if (wanted.centred_key)
    centred_key_ = take_tensor(problem.dtype(), {batch, problem.kv_heads, problem.keys, round_up(width, 8)}, workspace);
}

Kernel QuantisedPair::kernel(const Problem& problem, int64_t width) {
  return Kernel(kQuantiseRows).define("element", problem.dtype()).define("head_size", int(width));
}

void QuantisedPair::fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key,
                         const PreparedMask& mask, const float* centres, float shift_scale) const {
  if (!query_bytes_.present()) return;
  const int64_t query_blocks = problem_.batch * problem_.heads * params_.query.pitch / kRowsOfBlock;
  const int64_t key_blocks = problem_.batch * problem_.kv_heads * params_.key.pitch / kRowsOfBlock;
  launcher.launch(kernel(problem_, width_), {query_blocks + key_blocks, 4 * kRowsOfBlock},
                  kernels::QuantiseRowsParams{query.view(), key.view(), view_of(centred_key_), mask.scoring(), centres,
                                              params_, shift_scale, unsigned(query_blocks)});
}

Float8Values::Float8Values(const Problem& problem, const Tiling& tiling, Workspace& workspace)
    : problem_(problem), tiling_(tiling) {
  if (!uses_float8(problem, Pass::forward)) return;
  const Extents shape{problem.batch * problem.kv_heads, ceil_div(problem.keys, tiling.tile_keys),
                      round_up(problem.value_size, 8), tiling.tile_keys / 2};
  bytes_ = take_tensor(DType::float16, shape, workspace);
}

Kernel Float8Values::kernel(const Problem& problem, const Tiling& tiling) {
  Kernel result(kQuantiseValues);
  define_heads(result, problem).define("tile_keys", tiling.tile_keys);
  return define_raw_mask(result, problem);
}

void Float8Values::fill(Launcher& launcher, const AlignedInput& value, const PreparedMask& mask,
                        const kernels::Centres& centres) const {
  if (!bytes_.present()) return;
  constexpr int kThreads = 128;
  constexpr int64_t kPairsOfThread = 32;
  launcher.launch(
      kernel(problem_, tiling_), {ceil_div(bytes_.shape[0] * bytes_.strides[0], kPairsOfThread * kThreads), kThreads},
      kernels::QuantiseValuesParams{value.view(), view_of(bytes_), int(bytes_.shape[1]), mask.scoring(), centres});
}

}  // namespace anyattn::cuda
