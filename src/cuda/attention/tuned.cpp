#include "cuda/attention/tuned.hpp"

#include <algorithm>

#include "cuda/attention/configs.hpp"
#include "cuda/runtime/driver.hpp"

namespace anyattn::cuda {
namespace {

/// `anyattn tune` times no call with these, and some of them rule out tunings.
bool is_tunable(const Problem& problem) {
  const Visibility& visibility = problem.visibility;
  const bool causal = visibility.band.causal() && visibility.band.right == 0;
  return !visibility.blocks && !visibility.packing && (visibility.band.open() || causal) &&
         (!problem.has_mask(MaskKind::dense) || has_full_mask(problem)) && problem.softcap == 0 &&
         !problem.mask_gradient && !problem.deterministic && !has_long_rows(problem);
}

/// Streams would take longer than all the rest of planning.
std::string kind_of(const char* backend, const Problem& problem) {
  constexpr const char* kPrecisions[] = {",exact,", ",int8,", ",int8_fp8,"};
  const auto name = [](DType dtype) {
    return dtype == DType::bfloat16 ? "bfloat16" : dtype == DType::float16 ? "float16" : "float32";
  };
  std::string kind;
  kind.reserve(96);
  kind.append(backend).append(kPrecisions[int(problem.precision)]).append(name(problem.dtype()));
  for (const int64_t size : {problem.head_size, problem.value_size, problem.group()})
    kind += ',' + std::to_string(size);
  if (problem.has_mask(MaskKind::key)) kind += ",key_mask";
  if (problem.has_mask(MaskKind::dense))
    kind.append(",mask_of_").append(has_bit_tiles(problem) ? "bool" : name(problem.visibility.mask.dtype));
  if (!problem.visibility.band.open()) kind += ",causal";
  if (problem.dropout != 0) kind += ",dropout";
  if (problem.needs_backward) kind += ",training";
  return kind;
}

std::array<int64_t, 3> sizes_of(const Problem& problem) {
  return {problem.batch * problem.heads, problem.queries, problem.keys};
}

}  // namespace

const TunedCall* find_tuned(const char* backend, const Problem& problem, int architecture) {
  if (architecture != 0) return nullptr;
  const TuningFile& file = tuning_file(problem.device().index);
  if (file.calls.empty() || !is_tunable(problem)) return nullptr;
  if (file.architecture != find_card(problem.device().index, 0).architecture) return nullptr;

  // Near enough are twice or half the batch, as guidance gives, and the lengths of other aspect ratios.
  constexpr double kMostRatios[] = {2, 1.25, 1.25};
  const std::string kind = kind_of(backend, problem);
  const auto sizes = sizes_of(problem);
  const TunedCall* nearest = nullptr;
  double least = 0;
  for (const TunedCall& call : file.calls) {
    bool is_near = call.kind == kind;
    double distance = 1;
    for (size_t axis = 0; is_near && axis < sizes.size(); ++axis) {
      const auto [fewer, more] = std::minmax(sizes[axis], call.sizes[axis]);
      const double ratio = double(more) / double(fewer);
      is_near = ratio <= kMostRatios[axis];
      distance *= ratio;
    }
    if (!is_near || (nearest != nullptr && distance >= least)) continue;
    nearest = &call;
    least = distance;
  }
  return nearest;
}

std::string describe_tuning(const char* backend, const Problem& problem, int architecture, const Choice& forward,
                            const Choice& backward) {
  if (forward.is_trial() && is_tunable(problem)) {  // `anyattn tune` reads this line
    const auto [matrices, queries, keys] = sizes_of(problem);
    return concat("\non trial, with ", forward.offers(), " forward and ", backward.offers(),
                  " backward tilings: ", kind_of(backend, problem), " ", matrices, " ", queries, " ", keys);
  }
  const TunedCall* tuned = find_tuned(backend, problem, architecture);
  if (tuned == nullptr) {
    const std::string fault = architecture == 0 ? tuning_file(problem.device().index).fault : "";
    return fault.empty() ? fault : "\n" + fault;
  }
  const auto tiling = [](const Choice& choice) {
    return choice.taken() == 0 ? "the usual tiling" : concat("tiling ", choice.taken());
  };
  std::string text = concat("\nanyattn tune timed ", tuned->sizes[0], " heads of ", tuned->sizes[1], " queries x ",
                            tuned->sizes[2], " keys: ", tiling(forward), " forward");
  if (problem.needs_backward) text += concat(", ", tiling(backward), " backward");
  if (tuned->faster_torch != "-") text += concat("\nanyattn tune found torch ", tuned->faster_torch, " faster");
  return text;
}

}  // namespace anyattn::cuda
