// A block's share of the tokens, and sums over its threads.
#pragma once

#include "ptx/copy.cuh"
#include "rowwise/chunk.cuh"

namespace anyattn::kernels {

/// The channels of a row's chunk. They are neighbours, unless channel i of the first `Half` turns with i + Half. Then
/// elements j and j + 4 are such a pair.
template <int Half = 0>
struct Channels {
  static constexpr bool kContiguous = Half == 0;
  int chunk;
  bool exists;  // false for a thread without work

  DEVICE int operator[](int i) const {
    const int pair = 4 * chunk + i % 4;
    if (!kContiguous && (Config::aligned ? 4 * chunk : pair) < Half) return pair + i / 4 * Half;
    return kContiguous || Config::aligned ? kChunk * chunk + i : 2 * pair + i / 4;
  }
  DEVICE bool has(int i) const { return exists && (Config::aligned || (*this)[i] < Config::channels); }
};

/// A block takes a run of one sample's tokens, and one tile of the channels. A thread keeps its channels throughout,
/// so that it can sum a shared operand's gradient in registers.
struct Share {
  int tile, run, batch, token, end;

  DEVICE explicit Share(const RowParams& params)
      : tile(int(blockIdx.x % Config::tiles)),
        run(int(blockIdx.x / Config::tiles)),
        batch(int(u32(run) / u32(params.blocks_per_sample))),
        token((run - batch * params.blocks_per_sample) * params.tokens_per_block),
        end(min(token + params.tokens_per_block, params.tokens)) {}

  /// Whether there is another step.
  DEVICE bool advance() {
    token += Config::rows;
    return Config::loops && token < end;
  }

  /// Asks for the chunk of a later token, without holding registers for it.
  template <DType Element, int Half>
  DEVICE void prefetch(const View& view, int head, int later, const Channels<Half>& channels) const {
    if (!Config::prefetch || !Config::aligned || later >= end || !channels.exists) return;
    ptx::prefetch_to_l2(row_of<Bits<Element>>(view, batch, head, later) + kChunk * channels.chunk);
  }
};

/// Sums over each run of `Group` threads, which is a power of two or whole warps. The order is fixed.
template <int Group>
class GroupSum {
 public:
  template <int Count>
  DEVICE void operator()(float (&values)[Count]) {
    static_assert(Count <= kMostValues);
    if constexpr (Group <= 32) {
#pragma unroll
      for (int distance = Group / 2; distance > 0; distance /= 2) {
        ANYATTN_EACH(i, Count) values[i] += __shfl_xor_sync(kAllLanes, values[i], distance);
      }
    } else {
      // With two buffers, one barrier also keeps a fast warp from overwriting what a slow one has yet to read.
      float* sums = buffers()[turn_ ^= 1][min(lane(), Count - 1)];
      const float of_warp = one_for_each_lane(values);
      if (lane() < Count) sums[threadIdx.x / 32] = of_warp;
      __syncthreads();
      const int first = Group == Config::threads ? 0 : int(threadIdx.x / Group) * (Group / 32);
      float total = sums[first];
      ANYATTN_EACH(warp, Group / 32 - 1) total += sums[first + warp + 1];
      ANYATTN_EACH(i, Count) values[i] = Count == 1 ? total : __shfl_sync(kAllLanes, total, i);
    }
  }

 private:
  /// Gives lane i the warp's sum of value i. In each exchange, a lane hands half of its values to its partner.
  template <int Distance = 1, int Count>
  static DEVICE float one_for_each_lane(const float (&values)[Count]) {
    if constexpr (Distance == 32) {
      static_assert(Count == 1);
      return values[0];
    } else {
      const bool keeps_odd = (lane() & Distance) != 0;
      float kept[ceil_div(Count, 2)];
      ANYATTN_EACH(i, ceil_div(Count, 2)) {
        const float even = values[2 * i], odd = values[smaller(2 * i + 1, Count - 1)];
        kept[i] = (keeps_odd ? odd : even) + __shfl_xor_sync(kAllLanes, keeps_odd ? even : odd, Distance);
      }
      return one_for_each_lane<2 * Distance>(kept);
    }
  }

  static constexpr int kMostValues = 3 * Config::rows * Config::chunks;
  using Buffers = float[2][kMostValues][round_up(Config::threads / 32, 4)];

  static DEVICE Buffers& buffers() {
    __shared__ __align__(16) Buffers memory;
    return memory;
  }

  int turn_ = 0;
};

}  // namespace anyattn::kernels
