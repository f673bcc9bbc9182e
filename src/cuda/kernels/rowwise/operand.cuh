// The operands of the kernels whose rows have no heads. A thread takes `rows` tokens in a step, with `chunks` of each.
#pragma once

#include "rowwise/block.cuh"

#define ANYATTN_EACH_CHUNK(row, k) ANYATTN_EACH(row, Config::rows) ANYATTN_EACH(k, Config::chunks)
#define ANYATTN_INPUT(name) const Input<Config::name##_dtype, Config::name##_use> name(params.name.value, share)
#define ANYATTN_GRADIENT(name) \
  Gradient<Config::name##_dtype, Config::name##_use> grad_##name { params.name.gradient, share }

namespace anyattn::kernels {

DEVICE Channels<> channels_of(const Share& share, int k) {
  constexpr int kChunks = ceil_div(Config::channels, kChunk);
  const int chunk = (share.tile * Config::chunks + k) * Config::threads + int(threadIdx.x);
  return {chunk, Config::tiles * Config::chunks * Config::threads == kChunks || chunk < kChunks};
}

/// One step's values. Those of each token are loaded at once, and shared ones from the cache as they are needed.
template <DType Element, int Use>
class Input {
 public:
  static constexpr bool kPresent = (Use & kHasValue) != 0;

  DEVICE Input(const View& view, const Share& share) : view_(view), share_(share) {
    if constexpr (kPresent && (Use & kPerToken) != 0) {
      // The last token stands in for those past the end.
      ANYATTN_EACH_CHUNK(row, k) held_[row][k] = load(min(share.token + row, share.end - 1), k);
      ANYATTN_EACH_CHUNK(row, k)
      share.prefetch<Element>(view, 0, share.token + Config::rows + row, channels_of(share, k));
    }
  }

  DEVICE Floats operator()(int row, int k) const {
    return ((Use & kPerToken) != 0 ? held_[row][k] : load(0, k)).widened();
  }
  DEVICE Floats times(const Floats& x, int row, int k) const { return kPresent ? x * (*this)(row, k) : x; }
  DEVICE Floats plus(const Floats& x, int row, int k) const { return kPresent ? x + (*this)(row, k) : x; }

 private:
  DEVICE Chunk<Element> load(int token, int k) const {
    return Chunk<Element>::load(view_, share_.batch, 0, token, channels_of(share_, k));
  }

  const View& view_;
  const Share& share_;
  Chunk<Element> held_[Config::rows][Config::chunks];
};

/// The gradient of a result.
template <DType Element, int Use>
using Incoming = Input<Element, Use == 0 ? 0 : kHasValue | kPerToken>;

/// Also gives what was written.
template <DType Element>
DEVICE Floats write(const View& view, const Share& share, int row, int k, const Floats& x) {
  const auto chunk = Chunk<Element>::rounded(x);
  if (row == 0 || share.token + row < share.end)
    chunk.store(view, share.batch, 0, share.token + row, channels_of(share, k));
  return chunk.widened();
}

template <DType Element, int Use>
struct Gradient {
  static constexpr bool kWanted = (Use & kHasGradient) != 0, kSummed = kWanted && (Use & kPerToken) == 0;
  const View& view;
  const Share& share;
  Floats sums[Config::chunks]{};

  DEVICE void take(int row, int k, const Floats& x) {
    if constexpr (kSummed) {
      if (row == 0 || share.token + row < share.end) sums[k] = sums[k] + x;
    } else if constexpr (kWanted) {
      write<Element>(view, share, row, k, x);
    }
  }

  DEVICE void finish() const {
    if constexpr (kSummed) {
      ANYATTN_EACH(k, Config::chunks)
      Chunk<DType::float32>::rounded(sums[k]).store(view, share.run, 0, 0, channels_of(share, k));
    }
  }
};

}  // namespace anyattn::kernels
