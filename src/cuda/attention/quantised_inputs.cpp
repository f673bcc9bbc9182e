#include "cuda/attention/quantised_inputs.hpp"

#include <algorithm>

namespace anyattn::cuda {
namespace {

using kernels::Divisor, kernels::kQuantiseThreads, kernels::kRunKeys;

constexpr KernelFile kQuantise{"attention/quantise/quantise_inputs.cuh", "anyattn_quantise_inputs"};
constexpr KernelFile kRequantise{"attention/quantise/requantise_values.cuh", "anyattn_requantise_values"};
ANYATTN_CONFIG(ValuesConfig, ANYATTN_QUANTISE_VALUES_FIELDS);

int value_tile_keys(const Problem& problem, const Tiling& tiling, Pass pass) {
  return uses_float8(problem, pass) ? tiling.tile_keys : kernels::kPatchKeys;
}

Kernel kernel(const KernelFile& file, const Problem& problem, const Tiling& tiling, Pass pass) {
  return Kernel(file, head_config(problem), precision_config(problem, pass), raw_mask_config(problem),
                ValueRangeConfig{tiling.half_sums},
                ValuesConfig{value_tile_keys(problem, tiling, pass), pass == Pass::grad_weights});
}

kernels::QuantisedRows take_scales(const Tensor& bytes, int64_t tile, Workspace& workspace) {
  const int64_t pitch = round_up(round_up(bytes.shape[2], tile), kRunKeys);
  return {view_of(bytes), workspace.take<float>(bytes.shape[0] * bytes.shape[1] * pitch), int(pitch)};
}

}  // namespace

QuantisedInputs::QuantisedInputs(const Problem& problem, const Tiling& tiling, Pass pass, bool with_lse,
                                 Workspace& workspace)
    : problem_(problem), tiling_(tiling), pass_(pass) {
  if (!uses_int8(problem)) return;
  const int64_t batch = problem.batch;
  const int64_t pairs = kernels::quantised_pairs(int(problem.head_size));
  if (!tiling.quantises_queries) {
    query_bytes_ = take_tensor(DType::float16, {batch, problem.heads, problem.queries, pairs}, workspace);
    params_.query = take_scales(query_bytes_, 1, workspace);
  }
  key_bytes_ = take_tensor(DType::float16, {batch, problem.kv_heads, problem.keys, pairs}, workspace);
  params_.key = take_scales(key_bytes_, tiling.tile_keys, workspace);
  params_.run_scales = workspace.take<float>(batch * problem.kv_heads * params_.key.pitch / kRunKeys);
  if (with_lse) params_.lse_shift = workspace.take<float>(batch * problem.heads * problem.queries);
  if (pass == Pass::backward && !tiling.can_centre_keys) {
    const Extents shape{batch, problem.kv_heads, problem.keys, round_up(problem.head_size, 8)};
    centred_key_ = take_tensor(problem.dtype(), shape, workspace);
  }
  if (uses_float8(problem, pass)) {
    const Extents shape{batch * problem.kv_heads, ceil_div(problem.keys, tiling.tile_keys),
                        round_up(problem.value_size, 8), tiling.tile_keys / 2};
    value_bytes_ = take_tensor(DType::float16, shape, workspace);
  } else if (tiling.half_sums) {
    const Extents shape{batch, problem.kv_heads, problem.keys, round_up(problem.value_size, 8)};
    value_bytes_ = take_tensor(DType::float16, shape, workspace);
  }
}

std::vector<Kernel> QuantisedInputs::kernels_for(const Problem& problem, const Tiling& tiling, Pass pass) {
  if (!uses_int8(problem)) return {};
  std::vector<Kernel> list{kernel(kQuantise, problem, tiling, pass)};
  if (scales_values(problem, tiling, pass)) list.push_back(kernel(kRequantise, problem, tiling, pass));
  return list;
}

void QuantisedInputs::fill(Launcher& launcher, const AlignedInput& query, const AlignedInput& key, const Tensor& value,
                           const kernels::Scoring& scoring, const kernels::Centres& centres) const {
  if (!uses_int8(problem_)) return;
  const int64_t tile_keys = value_tile_keys(problem_, tiling_, pass_);
  const int64_t tiles = value_bytes_.present() ? ceil_div(problem_.keys, tile_keys) : 0;
  const int64_t patches = problem_.batch * problem_.kv_heads * tiles * (tile_keys / kernels::kPatchKeys) *
                          ceil_div(problem_.value_size, kernels::kPatchChannels);
  const kernels::QuantiseParams params{
      .query = query.view(),
      .key = key.view(),
      .value = view_of(value),
      .centred_key = view_of(centred_key_),
      .value_bytes = view_of(value_bytes_),
      .scoring = scoring,
      .centres = centres,
      .quantised = params_,
      .key_blocks = unsigned(problem_.batch * problem_.kv_heads * params_.key.pitch / kRunKeys),
      .query_blocks = unsigned(problem_.batch * problem_.heads * params_.query.pitch / kRunKeys),
      .value_patches = unsigned(patches),
      .heads = Divisor(problem_.heads),
      .key_heads = Divisor(problem_.kv_heads),
      .query_runs = Divisor(ceil_div(problem_.queries, kRunKeys)),
      .key_runs = Divisor(params_.key.pitch / kRunKeys),
      .value_tiles = Divisor(ceil_div(problem_.keys, tile_keys))};
  const int64_t value_blocks = ceil_div(patches, kQuantiseThreads / 32);
  launcher.launch(kernel(kQuantise, problem_, tiling_, pass_),
                  {value_blocks + params.key_blocks + params.query_blocks, kQuantiseThreads}, params);
  if (value_blocks == 0) return;
  constexpr int64_t kOneWave = 512;  // they seldom have work, and should leave at once
  launcher.launch(kernel(kRequantise, problem_, tiling_, pass_), {std::min(value_blocks, kOneWave), kQuantiseThreads},
                  params);
}

}  // namespace anyattn::cuda
