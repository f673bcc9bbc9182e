#include "cpu/attention/centres.hpp"

#include <array>
#include <cstring>

#include "cpu/attention/underflow.hpp"

namespace anyattn::cpu {
namespace {

constexpr int64_t kSamples = 128;

/// Padding is often hidden by a finite entry such as -10000, so only an ordinary one counts.
bool shows(const Tensor& mask, int64_t batch, int64_t head, int64_t query, int64_t key) {
  const std::byte* entry = mask.row(batch, head, query) + key * mask.strides[3] * size_of(mask.dtype);
  if (mask.dtype == DType::boolean) return *entry != std::byte{0};
  return with_levels(mask.dtype, [&]<class Bits>(MaskLevels<Bits> levels) {
    Bits bits = 0;
    std::memcpy(&bits, entry, sizeof bits);
    return bits <= levels.ordinary;
  });
}

/// Whether one of a few queries, spread evenly over those that the band allows, sees the key.
bool is_seen(const CpuTiling& tiling, const Tile& key) {
  const Region& region = tiling.region;
  const int64_t first = std::max(region.first_query, key.first - tiling.band.right);
  const int64_t last = std::min(region.first_query + region.queries - 1, key.first + tiling.band.left);
  if (first > last) return false;
  const Tensor& mask = tiling.problem.visibility.mask;
  if (!mask.present()) return true;
  constexpr int64_t kGaps = 8;
  const int64_t group = tiling.problem.group();
  for (int64_t head = 0; head < (mask.strides[1] == 0 ? std::min<int64_t>(group, 1) : group); ++head) {
    for (int64_t probe = 0; probe <= (mask.strides[2] == 0 ? 0 : kGaps); ++probe) {
      if (shows(mask, key.batch, key.head * group + head, first + (last - first) * probe / kGaps, key.first)) {
        return true;
      }
    }
  }
  return false;
}

/// Takes the first visible token of each stretch. Elements that are not finite are left out, so that they spoil only
/// the rows that see them.
void find_centre(const CpuTiling& tiling, const Tensor& tensor, Averaged averaged, int64_t kv_group, float* centre) {
  const FloatMode mode;
  const Region& region = tiling.region;
  const int64_t end = std::min(region.first_key + region.keys, region.first_query + region.queries + tiling.band.right);
  const int64_t stretch = averaged == Averaged::all ? 1 : ceil_div(end - region.first_key, kSamples);
  const int64_t channels = round_up(tensor.shape[3], kPadding);
  Tile token = tiling.key_tile(kv_group, 0);
  token.count = 1;
  std::array<double, kMaxHeadSize> total_weights{};
  std::array<double, kMaxHeadSize> totals{};
  for (int64_t first = region.first_key; first < end;) {
    // Floats sum only kSamples terms, whose weight keeps the sum finite.
    alignas(64) std::array<float, kMaxHeadSize> sums{};
    alignas(64) std::array<float, kMaxHeadSize> weights{};
    for (int64_t term = 0; term < kSamples && first < end; ++term, first += stretch) {
      const int64_t stop = std::min(first + stretch, end);
      token.first = first;
      while (token.first < stop && !is_seen(tiling, token)) ++token.first;
      if (token.first == stop) continue;
      tiling.kernels.add_finite(block_of(tensor, token), 1.0F / kSamples, sums.data(), weights.data());
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      totals[channel] += sums[channel];
      total_weights[channel] += weights[channel];
    }
  }
  for (int64_t channel = 0; channel < channels; ++channel) {
    centre[channel] = float(totals[channel] / std::max(total_weights[channel], 1.0 / kSamples));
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
