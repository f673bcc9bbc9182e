// Finds the Centres. One block for the keys of each Segment and, for FP8, one for its values. Config gives `element`,
// `head_size`, `value_size`, `float8` and what the mask hook reads.
#pragma once

#include "ptx/sync.cuh"
#include "segment.cuh"

namespace anyattn::kernels {

constexpr int kCentreThreads = 1024;

/// Any centre gives the same result in exact arithmetic, and one near the mean keeps rounding errors small. So the mean
/// of some evenly spread visible keys serves, and no pass over the tensor is needed.
class KeyCentre {
  static constexpr int kSamples = 128;
  static constexpr int kNone = 0x7fffffff;

 public:
  DEVICE static void find(const FindCentresParams& params, int row) {
    constexpr int kChannels = round_up(Config::head_size, 8);
    constexpr int kGroups = smaller(kCentreThreads / kChannels, 16);
    __shared__ int samples[kSamples];
    __shared__ float sums[kCentreThreads];
    const Segment segment(params, row);
    const int count = choose(samples, segment, params.scoring);

    const int channel = int(threadIdx.x % kChannels);
    const int group = int(threadIdx.x / kChannels);
    float sum = 0;
#pragma unroll 16
    for (int first = 0; first < kSamples; first += kGroups) {
      const int key = group < kGroups && first + group < kSamples ? samples[first + group] : kNone;
      const auto* elements =
          row_of<Bits<Config::element>>(params.key, segment.batch, segment.key_head, key == kNone ? 0 : key);
      const float x = value_of<Config::element>(elements[channel]);
      sum += key != kNone && fabsf(x) < infinity() ? x / kSamples : 0.f;  // a NaN spoils only the rows that see it
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (group != 0) return;
    for (int other = 1; other < kGroups; ++other) sum += sums[other * kChannels + channel];
    params.centres.key[i64(row) * kChannels + channel] = sum * (float(kSamples) / float(max(count, 1)));
  }

 private:
  /// Takes the first visible key of each of kSamples stretches, and says how many have one.
  DEVICE static int choose(int* samples, const Segment& segment, const Scoring& scoring) {
    constexpr int kLanes = kCentreThreads / kSamples;
    const Span keys = segment.stretch(int(threadIdx.x / kLanes), kSamples);
    int found = kNone;
    for (int key = keys.first + lane() % kLanes; found == kNone && key < keys.end; key += kLanes)
      found = largest_bias(scoring, segment.batch, segment.key_head, key) > kHidingBias ? key : kNone;
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      found = min(found, __shfl_xor_sync(kAllLanes, found, distance));
    if (lane() % kLanes == 0) samples[threadIdx.x / kLanes] = found;
    return __syncthreads_count(int(lane() % kLanes == 0 && found != kNone));
  }
};

/// The values' reach takes a whole pass anyway, so their centre is the true mean.
DEVICE void find_value_centre(const FindCentresParams& params, int row) {
  constexpr int kChannels = round_up(Config::value_size, 8);
  if (threadIdx.x >= kChannels) return;
  const ValueSurvey* surveys = params.surveys + i64(row) * params.parts * kChannels + threadIdx.x;
  ValueSurvey total = surveys[0];
#pragma unroll 8
  for (int part = 1; part < params.parts; ++part) total = joined(total, surveys[part * kChannels]);
  const float centre = total.weight > 0 ? total.sum / total.weight : 0.f;
  params.centres.value[i64(row) * kChannels + threadIdx.x] = centre;
  params.centres.value_reach[i64(row) * kChannels + threadIdx.x] =
      fmaxf(fmaxf(total.high - centre, centre - total.low), 0.f);
}

extern "C" __global__ void __launch_bounds__(kCentreThreads)
    anyattn_find_centres(const __grid_constant__ FindCentresParams params) {
  constexpr int kTensors = Config::float8 ? 2 : 1;
  ptx::follow_previous_kernel();
  if (blockIdx.x % kTensors == 0) {
    KeyCentre::find(params, int(blockIdx.x / kTensors));
  } else {
    find_value_centre(params, int(blockIdx.x / kTensors));
  }
}

}  // namespace anyattn::kernels
