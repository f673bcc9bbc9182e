#include "cpu/centres.hpp"

#include <array>
#include <cstring>

#include "cpu/low_entries.hpp"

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
bool is_seen(const Tiling& tiling, const Tile& key) {
  const Region& region = tiling.region;
  const int64_t first = std::max(region.first_query, key.first - tiling.band.right);
  const int64_t last = std::min(region.first_query + region.queries - 1, key.first + tiling.band.left);
  if (first > last) return false;
  const Tensor& mask = tiling.problem.mask;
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

/// Takes the first visible key of each of kSamples stretches. Elements that are not finite are left out, so that they
/// spoil only the rows that see them.
void find_centre(const Tiling& tiling, const Tensor& tensor, int64_t unit, float* centre) {
  const FloatMode mode;
  constexpr float kWeight = 1.0F / kSamples;  // keeps the sums finite
  alignas(64) std::array<float, kMaxHeadSize> sums{};
  alignas(64) std::array<float, kMaxHeadSize> weights{};
  Tile key = tiling.key_tile(unit, 0);
  key.count = 1;
  const Region& region = tiling.region;
  const int64_t end = std::min(region.first_key + region.keys, region.first_query + region.queries + tiling.band.right);
  const int64_t stretch = ceil_div(end - region.first_key, kSamples);
  for (int64_t first = region.first_key; first < end; first += stretch) {
    const int64_t stop = std::min(first + stretch, end);
    key.first = first;
    while (key.first < stop && !is_seen(tiling, key)) ++key.first;
    if (key.first == stop) continue;
    tiling.kernels.add_finite(block_of(tensor, key), kWeight, sums.data(), weights.data());
  }
  for (int channel = 0; channel < round_up(tensor.shape[3], kPadding); ++channel) {
    centre[channel] = sums[channel] / std::max(weights[channel], kWeight);
  }
}

}  // namespace

Matrix find_centres(const Tiling& tiling, const Tensor& tensor, const Executor& executor, Workspace& workspace,
                    bool measure_only) {
  const Matrix centres = Shape{tiling.units, round_up(tensor.shape[3], kPadding)}.take(workspace);
  if (measure_only) return centres;
  executor.for_each(tiling.units, [&](int64_t unit, int) {
    find_centre(tiling, tensor, unit, centres.data + unit * centres.stride);
  });
  return centres;
}

}  // namespace anyattn::cpu
