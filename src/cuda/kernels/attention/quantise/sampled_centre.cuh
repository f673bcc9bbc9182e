// The centre of the keys in exact mode. Any vector gives the same dQ, and one near the keys' mean the least rounding
// error, so a sample does. It is a number of the keys' dtype, so that subtracting it from keys near it is exact.
#pragma once

#include "attention/quantise/segment.cuh"

namespace anyattn::kernels {

/// The visible key drawn from one stretch of the keys; -1 if there is none.
DEVICE int draw_key(const Scoring& scoring, const Segment& segment, u32 sample, int samples) {
  const Span keys = segment.stretch(int(sample), samples);
  const int count = keys.end - keys.first;
  // A regular step could keep to a few columns of a picture.
  const int start = int(u64(sample * 0x9e3779b9U) * max(count, 0) >> 32);
#pragma unroll 1
  for (int i = start; i < start + count; ++i) {
    const int key = keys.first + (i < count ? i : i - count);
    if (largest_bias(scoring, segment.batch, segment.key_head, key) > kPaddingBias) return key;
  }
  return -1;
}

/// For a block, which finds kCentreChannels of one Segment's centre. Each thread takes some samples of one channel.
template <int Threads>
DEVICE void sample_centre(const View& view, const Scoring& scoring, u32 block, float* centres) {
  constexpr int kChannels = round_up(Config::head_size, 8);
  constexpr int kBlocks = ceil_div(kChannels, kCentreChannels);
  constexpr int kGroups = Threads / kCentreChannels, kOwn = kCentreSamples / kGroups;
  __shared__ float quietest_of[kGroups][kCentreChannels], totals[3][kGroups][kCentreChannels];
  const u32 group = threadIdx.x / kCentreChannels, member = threadIdx.x % kCentreChannels;

  const Segment segment(scoring, int(block / kBlocks));
  const int channel = int(block % kBlocks) * kCentreChannels + int(member);
  const auto* column =
      row_of<Bits<Config::element>>(view, segment.batch, segment.key_head, 0) + min(channel, kChannels - 1);
  // The error that a centre's own noise lets into dQ grows as the root of keys over samples, so those keep their ratio.
  const int rounds = max((segment.keys.end - segment.keys.first) / (kKeysOfSample * kCentreSamples), 1);
  float quietest = infinity();
  float count = 0, sum = 0, squares = 0;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    const int own_key =
        draw_key(scoring, segment, (group * kOwn + lane() % kOwn) * rounds + round, kCentreSamples * rounds);
    const u32 drawn = __ballot_sync(kAllLanes, own_key >= 0);
    float x[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      x[i] = value_of<Config::element>(column[max(__shfl_sync(kAllLanes, own_key, i), 0) * view.token_stride]);

    // Huge keys that only some queries see would drag the centre away from the keys that the others see. So elements
    // far above the quietest run of four samples are left out, and with them all that are not finite.
    if (round == 0) {
#pragma unroll
      for (int i = 0; i < kOwn; i += 4) {
        const float reach = fmaxf(fmaxf(fabsf(x[i]), fabsf(x[i + 1])), fmaxf(fabsf(x[i + 2]), fabsf(x[i + 3])));
        if ((drawn >> i & 15) == 15 && reach > 0) quietest = fminf(quietest, reach);
      }
      quietest_of[group][member] = quietest;
      __syncthreads();
#pragma unroll
      for (const auto& other : quietest_of) quietest = fminf(quietest, other[member]);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if ((drawn >> i & 1) == 0 || !(fabsf(x[i]) < 8 * quietest)) continue;
      count += 1;
      sum += x[i];
      squares = fmaf(x[i], x[i], squares);
    }
  }
  totals[0][group][member] = count;
  totals[1][group][member] = sum;
  totals[2][group][member] = squares;
  __syncthreads();
  if (group > 0 || channel >= kChannels) return;

#pragma unroll
  for (int other = 1; other < kGroups; ++other) {
    count += totals[0][other][member];
    sum += totals[1][other][member];
    squares += totals[2][other][member];
  }
  // A mean within four standard errors of 0 is noise. Without it, plain keys are not rounded again.
  float centre = sum * sum * (count + 16) > 16 * count * squares ? __fdividef(sum, count) : 0.f;
  if constexpr (Config::element != DType::float32)
    centre = ptx::widen<Config::element>(ptx::pack<Config::element>(centre, 0), 0);
  centres[i64(block / kBlocks) * kChannels + channel] = centre;
}

}  // namespace anyattn::kernels
