// Makes the scaled values. A warp takes a patch of 32 keys and 64 channels, and a thread 16 keys of 4 channels.
//
// An 8-bit operand must have the summed axis along its rows, so each tile of keys is stored transposed. Within every
// 16, the keys are in the order in which a thread holds their weights.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "attention/quantise/segment.cuh"

namespace anyattn::kernels {

class ValuePatch {
  static constexpr int kChannels = round_up(Config::value_size, 8);
  static constexpr float kLargest = Config::narrow_values ? kLargestNarrowValue : kLargestFloat8;

 public:
  /// Starts loading. Neighbouring threads take 32 adjacent keys, and so write whole sectors.
  DEVICE ValuePatch(const QuantiseParams& params, u32 patch) : params_(params), scoring_(params.scoring) {
    constexpr u32 kAcross = ceil_div(kChannels, kPatchChannels), kAlong = Config::tile_keys / kPatchKeys;
    const u32 key_heads = scoring_.sizes.heads / scoring_.sizes.gqa_group;
    const u32 tile = patch / (kAcross * kAlong);
    const int first_of_warp =
        int(tile / key_heads % params.value_tiles * kAlong + patch / kAcross % kAlong) * kPatchKeys;
    // Lanes past the last channel repeat the work of others.
    channel_ = min(int(patch % kAcross) * kPatchChannels + lane() / 2 * 4, kChannels - 4);
    key_head_ = int(tile % key_heads);
    first_key_ = first_of_warp + lane() % 2 * 16;
    batch_ = int(tile / key_heads / params.value_tiles);
    matrix_ = int(batch_ * key_heads + key_head_);

    const u16* column = row_of<u16>(params.value, batch_, key_head_, 0) + channel_;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      pairs_[i] = __ldcs(reinterpret_cast<const uint2*>(column + key(i) * params.value.token_stride));
    const int asked = first_of_warp + lane();
    const bool visible = asked < scoring_.sizes.keys && largest_bias(scoring_, batch_, key_head_, asked) != -infinity();
    visible_ = __ballot_sync(kAllLanes, visible) >> lane() % 2 * 16 & 0xffff;
  }

  /// Rounds the values as `reach` says, with zeros for hidden keys. One that lies further out is reported.
  DEVICE void round(const float* reach) const {
    float x[16][4];
    constexpr int kTogether = Config::packed ? 1 : 16;  // keys that are sure to share their Centres
#pragma unroll
    for (int first = 0; first < 16; first += kTogether) {
      const i64 at = centre_offset<Config::value_size, Config::packed>(scoring_, batch_, key_head_,
                                                                       scoring_.sizes.queries + key(first)) +
                     channel_;
      const float4 centres = *reinterpret_cast<const float4*>(params_.centres.value + at);
      const float4 reaches = *reinterpret_cast<const float4*>(reach + at);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float factor = __fdividef(kLargest, fmaxf(part(reaches, c), 1e-30f));
        float furthest = 0;
#pragma unroll
        for (int i = first; i < first + kTogether; ++i) {
          const float value = ptx::widen<Config::element>(c < 2 ? pairs_[i].x : pairs_[i].y, c % 2);
          const float centred = (visible_ >> i & 1) != 0 ? value - part(centres, c) : 0.f;
          furthest = fmaxf(furthest, fabsf(centred));
          x[i][c] = centred * (Config::float8 ? factor * dither(i) : factor);
          if constexpr (Config::packed) x[i][c] = fmaxf(x[i][c], -kLargest);  // an overflow's NaN would spread
        }
        if (furthest > part(reaches, c)) {
          atomicMax(reinterpret_cast<int*>(params_.centres.value_reach + at + c), __float_as_int(furthest));
          *params_.centres.out_of_reach = 1;
        }
      }
    }
    if constexpr (Config::float8) {
      store_bytes(x);
    } else {
      store_halves(x);
    }
  }

 private:
  DEVICE void store_halves(const float (&x)[16][4]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const auto pair = [&](int c) { return ptx::pack<DType::float16>(x[i][c], x[i][c + 1]); };
      ptx::store_if(first_key_ + i < scoring_.sizes.keys,
                    row_of<u16>(params_.value_bytes, batch_, key_head_, first_key_ + i) + channel_, {pair(0), pair(2)});
    }
  }

  DEVICE void store_bytes(const float (&x)[16][4]) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto word = [&](int i) { return ptx::pack_float8(x[i][c], x[i + 1][c], x[i + 8][c], x[i + 9][c]); };
      u16* row = row_of<u16>(params_.value_bytes, matrix_, first_key_ / Config::tile_keys, channel_ + c);
      *reinterpret_cast<uint4*>(row + first_key_ % Config::tile_keys / 2) = {word(0), word(2), word(4), word(6)};
    }
  }

  /// bfloat16 has so few values that their rounding errors would not average out over a long row. These factors, all
  /// within its own rounding of 1, blur them.
  DEVICE static constexpr float dither(int i) { return 1 + (float(i) - 7.5f) / 2048; }

  DEVICE static float part(const float4& four, int c) {
    const float parts[4] = {four.x, four.y, four.z, four.w};
    return parts[c];
  }

  DEVICE int key(int i) const { return min(first_key_ + i, scoring_.sizes.keys - 1); }

  const QuantiseParams& params_;
  const Scoring& scoring_;
  int batch_, key_head_, matrix_, first_key_, channel_;
  uint2 pairs_[16];
  u32 visible_;  // a bit for each key
};

}  // namespace anyattn::kernels
