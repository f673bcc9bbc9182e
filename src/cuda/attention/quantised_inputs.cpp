#include "cuda/attention/quantised_inputs.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kQuantiseRows{"attention/quantise/quantise_rows.cuh", "anyattn_quantise_rows"};
constexpr KernelFile kQuantiseValues{"attention/quantise/quantise_values.cuh", "anyattn_quantise_values"};
ANYATTN_CONFIG(ValuesConfig, ANYATTN_QUANTISE_VALUES_FIELDS);

constexpr int kRowsOfBlock = 64;

Kernel rows_kernel(const Problem& problem) {
  return Kernel(kQuantiseRows, head_config(problem), raw_mask_config(problem));
}

Kernel values_kernel(const Problem& problem, const Tiling& tiling) {
  return Kernel(kQuantiseValues, head_config(problem), raw_mask_config(problem), ValuesConfig{tiling.tile_keys});
}

kernels::QuantisedRows take_scales(const Tensor& bytes, int64_t tile, Workspace& workspace) {
  const int64_t pitch = round_up(round_up(bytes.shape[2], tile), kRowsOfBlock);
  return {view_of(bytes), workspace.take<float>(bytes.shape[0] * bytes.shape[1] * pitch), int(pitch)};
}

}  // namespace

QuantisedInputs::QuantisedInputs(const Problem& problem, const Tiling& tiling, Pass pass, bool with_lse,
                                 Workspace& workspace)
    : problem_(problem), tiling_(tiling) {
  if (!uses_int8(problem)) return;
  const int64_t batch = problem.batch;
  const int64_t pairs = kernels::quantised_pairs(int(problem.head_size));
  query_bytes_ = take_tensor(DType::float16, {batch, problem.heads, problem.queries, pairs}, workspace);
  key_bytes_ = take_tensor(DType::float16, {batch, problem.kv_heads, problem.keys, pairs}, workspace);
  params_ = {.query = take_scales(query_bytes_, 1, workspace),
             .key = take_scales(key_bytes_, tiling.tile_keys, workspace),
             .lse_shift = with_lse ? workspace.take<float>(batch * problem.heads * problem.queries) : nullptr};
  params_.run_scales = workspace.take<float>(batch * problem.kv_heads * params_.key.pitch / kernels::kRunKeys);
  if (pass == Pass::backward) {
    const Extents shape{batch, problem.kv_heads, problem.keys, round_up(problem.head_size, 8)};
    centred_key_ = take_tensor(problem.dtype(), shape, workspace);
  }
  if (uses_float8(problem, pass)) {
    const Extents shape{batch * problem.kv_heads, ceil_div(problem.keys, tiling.tile_keys),
                        round_up(problem.value_size, 8), tiling.tile_keys / 2};
    value_bytes_ = take_tensor(DType::float16, shape, workspace);
  }
}

std::vector<Kernel> QuantisedInputs::kernels_for(const Problem& problem, const Tiling& tiling, Pass pass) {
  if (!uses_int8(problem)) return {};
  if (!uses_float8(problem, pass)) return {rows_kernel(problem)};
  return {rows_kernel(problem), values_kernel(problem, tiling)};
}

void QuantisedInputs::fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key, const Tensor& value,
                           const PreparedMask& mask, const kernels::Centres& centres) const {
  if (!uses_int8(problem_)) return;
  if (value_bytes_.present()) {
    constexpr int kThreads = 128;
    constexpr int64_t kPairsOfThread = 32;
    const Extents& shape = value_bytes_.shape;
    launcher.launch(
        values_kernel(problem_, tiling_),
        {ceil_div(shape[0] * value_bytes_.strides[0], kPairsOfThread * kThreads), kThreads},
        kernels::QuantiseValuesParams{view_of(value), view_of(value_bytes_), int(shape[1]), mask.scoring(), centres});
  }
  const int64_t query_blocks = problem_.batch * problem_.heads * params_.query.pitch / kRowsOfBlock;
  const int64_t key_blocks = problem_.batch * problem_.kv_heads * params_.key.pitch / kRowsOfBlock;
  launcher.launch(rows_kernel(problem_), {query_blocks + key_blocks, 4 * kRowsOfBlock},
                  kernels::QuantiseRowsParams{query.view(), key.view(), view_of(centred_key_), mask.scoring(),
                                              centres.key, params_, unsigned(query_blocks)});
}

}  // namespace anyattn::cuda
