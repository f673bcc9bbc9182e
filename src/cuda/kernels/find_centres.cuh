// Finds the Centres of the keys and, for FP8, of the values. One block for each of them. Config gives `element`,
// `head_size`, `value_size`, `float8` and what the mask hook reads.
//
// Any centre gives the same result in exact arithmetic, and one near the mean keeps rounding errors small. So the mean
// of some evenly spread visible tokens serves, and no pass over the tensor is needed.
#pragma once

#include "mask.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

class CentreFinder {
 public:
  static constexpr int kThreads = 1024;
  static constexpr int kSamples = 128;

  struct Shared {
    int keys[kSamples];
    float sums[kThreads];
  };

  DEVICE CentreFinder(const FindCentresParams& params, Shared& shared, int row)
      : params_(params), scoring_(params.scoring), shared_(shared), row_(row) {
    const int key_heads = scoring_.sizes.heads / scoring_.sizes.group;
    segment_ = row / key_heads;
    batch_ = Config::packed ? 0 : segment_;
    key_head_ = row % key_heads;
  }

  /// Takes the first visible key of each of kSamples stretches.
  DEVICE void choose_samples() const {
    constexpr int kLanes = kThreads / kSamples;
    const Span keys = segment_keys();
    const int stretch = ceil_div(keys.end - keys.first, kSamples);
    const int first = keys.first + int(threadIdx.x / kLanes) * stretch;
    int found = kNone;
    for (int key = first + lane() % kLanes; found == kNone && key < min(first + stretch, keys.end); key += kLanes)
      found = counts(key) ? key : kNone;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      found = min(found, __shfl_xor_sync(kAllLanes, found, distance));
    if (lane() % kLanes == 0) shared_.keys[threadIdx.x / kLanes] = found;
    __syncthreads();
  }

  /// Elements that are not finite count as 0, so that they spoil only the rows that see them.
  template <int Width>
  DEVICE void average(const View& view, float* centres, float* cleared) const {
    constexpr int kChannels = round_up(Width, 8);
    constexpr int kGroups = smaller(kThreads / kChannels, 16);
    const int channel = int(threadIdx.x % kChannels);
    const int group = int(threadIdx.x / kChannels);
    float sum = 0;
#pragma unroll 16
    for (int sample = 0; sample < kSamples; sample += kGroups) {
      const int key = group < kGroups && sample + group < kSamples ? shared_.keys[sample + group] : kNone;
      const auto* row = row_of<Bits<Config::element>>(view, batch_, key_head_, key == kNone ? 0 : key);
      const float x = value_of<Config::element>(row[channel]);
      sum += key != kNone && fabsf(x) < infinity() ? x / kSamples : 0.f;
    }
    shared_.sums[threadIdx.x] = sum;
    const int count = __syncthreads_count(int(threadIdx.x < kSamples && shared_.keys[threadIdx.x % kSamples] != kNone));
    if (group != 0) return;
    for (int other = 1; other < kGroups; ++other) sum += shared_.sums[other * kChannels + channel];
    centres[i64(row_) * kChannels + channel] = sum * (float(kSamples) / float(max(count, 1)));
    if (cleared != nullptr) cleared[i64(row_) * kChannels + channel] = 0;
  }

 private:
  static constexpr int kNone = 0x7fffffff;

  DEVICE Mask<Config> mask() const { return {scoring_, batch_, key_head_ * scoring_.sizes.group}; }

  DEVICE Span segment_keys() const {
    if constexpr (!Config::packed) return {0, mask().keys_of(scoring_.sizes.queries - 1).end};
    const int first = min(max(params_.key_starts[segment_], 0), scoring_.sizes.keys);
    return {first, min(max(params_.key_starts[min(segment_ + 1, params_.sequences)], first), scoring_.sizes.keys)};
  }

  /// Whether the first, the middle or the last of the queries that may see a key does. Padding is often hidden with a
  /// finite bias such as -10000.
  DEVICE bool counts(int key) const {
    constexpr float kHidingBias = -1000;
    const Span queries = mask().queries_of(key);
    if (queries.first >= queries.end) return false;
    const auto sees = [&](int query) { return mask().bias_at(query, key) > kHidingBias; };
    if constexpr (Config::dense_mask)
      return sees(queries.first) || sees((queries.first + queries.end) / 2) || sees(queries.end - 1);
    return !Config::key_mask || sees(0);
  }

  const FindCentresParams& params_;
  const Scoring& scoring_;
  Shared& shared_;
  int row_, segment_, batch_, key_head_;
};

extern "C" __global__ void __launch_bounds__(CentreFinder::kThreads)
    anyattn_find_centres(const __grid_constant__ FindCentresParams params) {
  __shared__ CentreFinder::Shared shared;
  constexpr int kTensors = Config::float8 ? 2 : 1;
  const CentreFinder finder(params, shared, int(blockIdx.x / kTensors));
  ptx::follow_previous_kernel();
  finder.choose_samples();
  if (blockIdx.x % kTensors == 0) {
    finder.average<Config::head_size>(params.key, params.centres.key, nullptr);
  } else {
    finder.average<Config::value_size>(params.value, params.centres.value, params.centres.value_reach);
  }
}

}  // namespace anyattn::kernels
