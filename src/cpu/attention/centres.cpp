#include "cpu/attention/centres.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "attention/thresholds.hpp"
#include "cpu/attention/block_map.hpp"
#include "cpu/attention/underflow.hpp"

namespace anyattn::cpu {
namespace {

constexpr int64_t kSamples = 128;
constexpr float kLargest = std::numeric_limits<float>::max();

/// Whether one of a few queries, spread evenly over those that the band allows, sees the key.
bool is_seen(const CpuTiling& tiling, const Tile& key) {
  const Region& region = tiling.region;
  const int64_t first = std::max(region.first_query, key.first - tiling.band.right);
  const int64_t last = std::min(region.first_query + region.queries - 1, key.first + tiling.band.left);
  if (first > last) return false;
  if (tiling.problem.visibility.blocks) return is_listed(tiling, key, first, last);
  const Tensor& mask = tiling.problem.visibility.mask;
  if (!mask.present()) return true;
  const uint32_t padding = mask.dtype == DType::boolean ? 0 : entry_at_most(mask.dtype, kPaddingBias);
  const int64_t group = tiling.problem.group();
  for (int64_t head = 0; head < (mask.strides[1] == 0 ? std::min<int64_t>(group, 1) : group); ++head) {
    for (int probe = 0; probe < (tiling.problem.has_mask(MaskKind::key) ? 1 : kMaskProbes); ++probe) {
      const uint32_t entry =
          entry_at(mask, key.batch, key.head * group + head, probed_query(first, last, probe), key.first);
      if (mask.dtype == DType::boolean ? entry != 0 : entry < padding) return true;
    }
  }
  return false;
}

/// The mean of the first visible token of each stretch. Elements beyond `limit` are left out, so that they spoil only
/// the rows that see them. Returns the largest magnitude within the quietest few tokens in a row that are not all 0.
float find_mean(const CpuTiling& tiling, const Tensor& tensor, Averaged averaged, int64_t kv_group, float limit,
                float* mean) {
  constexpr int kFew = 8;
  const Region& region = tiling.region;
  const int64_t end = std::min(region.first_key + region.keys, region.first_query + region.queries + tiling.band.right);
  const int64_t stretch = averaged == Averaged::all ? 1 : ceil_div(end - region.first_key, kSamples);
  const int64_t channels = round_up(tensor.shape[3], kPadding);
  Tile token = tiling.key_tile(kv_group, 0);
  Tile run = token;  // neighbours that are still to be added
  run.count = 0;
  float quietest = kLargest, peak = 0;
  int64_t count = 0;
  std::array<double, kMaxHeadSize> total_weights, totals;
  std::fill_n(total_weights.begin(), channels, 0);
  std::fill_n(totals.begin(), channels, 0);
  for (int64_t first = region.first_key; first < end;) {
    // Floats sum only kSamples terms, whose weight keeps the sum finite.
    alignas(64) std::array<float, kMaxHeadSize> sums{};
    alignas(64) std::array<float, kMaxHeadSize> weights{};
    const auto add_run = [&] {
      if (run.count == 0) return;
      peak = std::max(
          peak, tiling.kernels.add_tokens(block_of(tensor, run), 1.0F / kSamples, limit, sums.data(), weights.data()));
      run.count = 0;
    };
    for (int64_t term = 0; term < kSamples && first < end; ++term, first += stretch) {
      const int64_t stop = std::min(first + stretch, end);
      token.first = first;
      while (token.first < stop && !is_seen(tiling, token)) ++token.first;
      if (token.first == stop) continue;
      if (token.first != run.first + run.count) add_run();
      if (run.count++ == 0) run.first = token.first;
      if (++count % kFew != 0) continue;
      add_run();
      if (peak > 0) quietest = std::min(quietest, peak);
      peak = 0;
    }
    add_run();
    for (int64_t channel = 0; channel < channels; ++channel) {
      totals[channel] += sums[channel];
      total_weights[channel] += weights[channel];
    }
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    mean[channel] = float(totals[channel] / std::max(total_weights[channel], 1.0 / kSamples));
  }
  return quietest;
}

/// Huge tokens can drag the mean far from the others, and so spoil rows that see only those. It is then found again
/// without the huge elements.
void find_centre(const CpuTiling& tiling, const Tensor& tensor, Averaged averaged, int64_t kv_group, float* centre) {
  const FloatMode mode;
  const float quietest = find_mean(tiling, tensor, averaged, kv_group, kLargest, centre);
  if (std::any_of(centre, centre + tensor.shape[3], [&](float mean) { return std::abs(mean) > quietest; })) {
    find_mean(tiling, tensor, averaged, kv_group, std::min(4 * quietest, kLargest), centre);
  }
}

}  // namespace

Matrix find_centres(const CpuTiling& tiling, const Tensor& tensor, Averaged averaged, const Executor& executor,
                    Workspace& workspace, bool measure_only) {
  const Matrix centres = Shape{tiling.kv_groups, round_up(tensor.shape[3], kPadding)}.take(workspace);
  if (measure_only) return centres;
  executor.for_each(tiling.kv_groups, [&](int64_t kv_group, int) {
    find_centre(tiling, tensor, averaged, kv_group, centres.data + kv_group * centres.stride);
  });
  return centres;
}

}  // namespace anyattn::cpu
