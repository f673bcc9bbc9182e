// output = rotate(rms_norm(x) * weight) or, given the gradient of that, those of x and the weight. A thread holds the
// same four pairs of `chunks` heads, so that it reads a table once for all of them.
#pragma once

#include "ptx/sync.cuh"
#include "rowwise/block.cuh"

namespace anyattn::kernels::rope {

constexpr bool kBackward = (Config::output_use & kHasGradient) != 0;
constexpr bool kWeighted = (Config::weight_use & kHasValue) != 0, kRotates = Config::turning > 0;
constexpr bool kSumsWeight = (Config::weight_use & kHasGradient) != 0,
               kWeightPerHead = (Config::weight_use & kPerHead) != 0;
constexpr int kGroups = Config::threads / Config::lanes;

using HeadChannels = Channels<Config::halves ? Config::turning : 0>;
using Heads = Floats[Config::chunks];

DEVICE int head_of(int k) { return k * kGroups + int(threadIdx.x / Config::lanes); }

DEVICE HeadChannels channels_in(int head = 0) {
  constexpr int kChunks = ceil_div(Config::channels, kChunk);
  const int chunk = int(threadIdx.x % Config::lanes);
  return {chunk,
          (Config::lanes == kChunks || chunk < kChunks) &&
              (Config::heads % kGroups == 0 && Config::heads / kGroups == Config::chunks || head < Config::heads)};
}

/// A token's cosines or sines for each element. Tables are small, so single loads serve any stride.
template <DType Element, int Use>
DEVICE Floats read_table(const View& view, const Share& share, int k) {
  const int head = (Use & kPerHead) != 0 ? min(head_of(k), Config::heads - 1) : 0;
  const auto* row = row_of<const Bits<Element>>(view, share.batch, head, share.token);
  const HeadChannels channels = channels_in();
  return Floats::of([&](int i) {
    const int pair = 4 * channels.chunk + (Config::halves ? i % 4 : i / 2);
    if (4 * Config::lanes != Config::turning && pair >= Config::turning) return 0.0f;
    return value_of<Element>(__ldg(row + (Config::full_tables ? channels[i] : pair) * view.channel_stride));
  });
}

struct Rotation {
  Floats cos, sin;

  /// In the backward it is the transpose.
  DEVICE Floats operator()(const Floats& x) const {
    return Floats::of([&](int i) {
      const int other = Config::halves ? i ^ 4 : i ^ 1,
                pair = 4 * channels_in().chunk + (Config::halves ? i % 4 : i / 2);
      if (4 * Config::lanes != Config::turning && pair >= Config::turning) return x[i];
      const float across = x[other] * sin[kBackward ? other : i];
      return fmaf(x[i], cos[i], (i < other) == kBackward ? across : -across);
    });
  }
};

/// Turns sums over a thread's chunks into means over the channels of a norm.
class Means {
 public:
  template <int Kinds>
  DEVICE void operator()(float (&sums)[Kinds * Config::chunks]) {
    if constexpr (Config::norm == kTokenNorm) {
      float totals[Kinds] = {};
      ANYATTN_EACH(i, Kinds * Config::chunks) totals[i / Config::chunks] += sums[i];
      sum_(totals);
      ANYATTN_EACH(i, Kinds * Config::chunks)
      sums[i] = totals[i / Config::chunks] * (1.0f / (Config::heads * Config::channels));
    } else {
      sum_(sums);
      ANYATTN_EACH(i, Kinds * Config::chunks) sums[i] *= 1.0f / Config::channels;
    }
  }

 private:
  GroupSum<Config::norm == kTokenNorm ? Config::threads : Config::lanes> sum_;
};

DEVICE void write_partial_sums(const View& view, const Share& share, Heads& sums) {
  using Partial = Chunk<DType::float32>;
  if constexpr (kWeightPerHead) {
    ANYATTN_EACH(k, Config::chunks)
    Partial::rounded(sums[k]).store(view, share.run, head_of(k), 0, channels_in(head_of(k)));
  } else {
    __shared__ Floats of_threads[Config::threads];
    of_threads[threadIdx.x] = sums[0];
    __syncthreads();
    if (threadIdx.x >= Config::lanes) return;
    for (int group = 1; group < kGroups; ++group) sums[0] = sums[0] + of_threads[group * Config::lanes + threadIdx.x];
    Partial::rounded(sums[0]).store(view, share.run, 0, 0, channels_in());
  }
}

extern "C" __global__ void __launch_bounds__(Config::threads, Config::resident)
    anyattn_norm_rope(const __grid_constant__ RowParams params) {
  using Data = Chunk<Config::x_dtype>;
  Means means;
  Heads weight_sums = {};
  Share share(params);
  const auto load = [&](const View& view, Data(&chunks)[Config::chunks]) {
    ANYATTN_EACH(k, Config::chunks)
    chunks[k] = Data::load(view, share.batch, head_of(k), share.token, channels_in(head_of(k)));
    ANYATTN_EACH(k, Config::chunks)
    share.prefetch<Config::x_dtype>(view, head_of(k), share.token + 1, channels_in(head_of(k)));
  };
  const auto store = [&](const View& view, int k, const Floats& x) {
    Data::rounded(x).store(view, share.batch, head_of(k), share.token, channels_in(head_of(k)));
  };
  const auto weighted = [&](const Floats& x, int k) {
    if constexpr (!kWeighted) return x;
    const int head = kWeightPerHead ? head_of(k) : 0;
    return x * (Chunk<Config::weight_dtype>::load(params.weight.value, 0, head, 0, channels_in(head)).widened() +
                params.weight_offset);
  };

  do {
    Data given[Config::chunks], incoming[Config::chunks];
    load(params.x.value, given);
    if constexpr (kBackward) load(params.output.gradient, incoming);
    constexpr bool kTablePerHead = ((Config::cos_use | Config::sin_use) & kPerHead) != 0;
    const auto rotation = [&](int k) {
      return Rotation{read_table<Config::cos_dtype, Config::cos_use>(params.cos.value, share, k),
                      read_table<Config::sin_dtype, Config::sin_use>(params.sin.value, share, k)};
    };
    const Rotation shared = kRotates && !kTablePerHead ? rotation(0) : Rotation{};
    const auto rotated = [&](const Floats& x, int k) {
      return !kRotates ? x : kTablePerHead ? rotation(k)(x) : shared(x);
    };

    Heads x, grad;
    float sums[(kBackward ? 2 : 1) * Config::chunks];  // of each head: x x, and then grad x
    ANYATTN_EACH(k, Config::chunks) {
      x[k] = given[k].widened();
      sums[k] = x[k].dot(x[k]);
      if constexpr (kBackward) {
        grad[k] = rotated(incoming[k].widened(), k);
        sums[Config::chunks + k] = weighted(grad[k], k).dot(x[k]);
      }
    }
    if constexpr (Config::norm != kNoNorm) means.operator()<kBackward ? 2 : 1>(sums);
    ANYATTN_EACH(k, Config::chunks) {
      const float factor = Config::norm == kNoNorm ? 1 : rsqrtf(sums[k] + params.eps);
      const Floats normed = x[k] * factor;
      if constexpr (kBackward) {
        Floats result = weighted(grad[k], k);
        if constexpr (Config::norm != kNoNorm)
          result = (result + normed * (-sums[Config::chunks + k] * factor)) * factor;
        if constexpr ((Config::x_use & kHasGradient) != 0) store(params.x.gradient, k, result);
        Floats& total = weight_sums[kWeightPerHead ? k : 0];
        if (kSumsWeight && channels_in(head_of(k)).exists) total = total + grad[k] * normed;
      } else {
        store(params.output.value, k, rotated(weighted(normed, k), k));
      }
    }
  } while (share.advance());
  if constexpr (kSumsWeight) {
    ptx::let_next_kernel_start();
    write_partial_sums(params.weight.gradient, share, weight_sums);
  }
}

}  // namespace anyattn::kernels::rope
