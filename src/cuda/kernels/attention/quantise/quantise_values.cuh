// Makes the scaled values. A warp takes a patch of 32 keys and 64 channels, and a thread 16 keys of 4 channels.
//
// An 8-bit operand must have the summed axis along its rows, so each tile of keys is stored transposed. Within every
// 16, the keys are in the order in which a thread holds their weights.
#pragma once

#include "attention/quantise/piece.cuh"
#include "attention/quantise/quantised.cuh"
#include "attention/quantise/segment.cuh"

namespace anyattn::kernels {

class ValuePatch {
  static constexpr int kChannels = round_up(Config::value_size, 8);
  static constexpr u32 kAcross = ceil_div(kChannels, kPatchChannels), kAlong = Config::tile_keys / kPatchKeys;
  static constexpr float kLargest = Config::narrow_values ? kLargestNarrowValue : kLargestFloat8;

 public:
  /// Starts loading. Neighbouring threads take 32 adjacent keys, and so write whole sectors.
  DEVICE ValuePatch(const QuantiseParams& params, u32 patch)
      : params_(params), tile_(patch / (kAcross * kAlong), params.key_heads, params.value_tiles) {
    const int keys = params.scoring.sizes.keys;
    const int first_of_warp = int(tile_.index * kAlong + patch / kAcross % kAlong) * kPatchKeys;
    const int first_channel = int(patch % kAcross) * kPatchChannels;
    channel_ = min(first_channel + lane() / 2 * 4, kChannels - 4);  // lanes past the last repeat the work of others
    first_key_ = first_of_warp + lane() % 2 * 16;

    const u16* row = row_of<u16>(params.value, tile_.batch, tile_.head, first_key_) + channel_;
#pragma unroll
    for (int i = 0; i < 16; ++i, row = ptx::indivisible(row + params.value.token_stride))
      pairs_[i] = i < keys - first_key_ ? __ldcs(reinterpret_cast<const uint2*>(row)) : uint2{};
    const int key = first_of_warp + lane();
    tile_.prefetch_ahead(params.value, key, first_channel, params);
    hidden_ = __ballot_sync(kAllLanes,
                            key >= keys || largest_bias(params.scoring, tile_.batch, tile_.head, key) == -infinity());
  }

  /// Rounds the values as `reach` says, with zeros for hidden keys. One that lies further out is reported.
  DEVICE void round(const float* reach) {
    float x[16][4];
    constexpr int kTogether = Config::packed ? 1 : 16;  // keys that are sure to share their Centres
#pragma unroll
    for (int first = 0; first < 16; first += kTogether) {
      const i64 at = tile_.centres_of<Config::value_size>(first_key_ + first, params_) + channel_;
      const float4 centres = *reinterpret_cast<const float4*>(params_.centres.value + at);
      const float4 reaches = *reinterpret_cast<const float4*>(reach + at);
      if (hidden_ != 0) hide({first, first + kTogether}, centres);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float factor = __fdividef(kLargest, fmaxf(part(reaches, c), 1e-30f));
        float furthest = 0;
#pragma unroll
        for (int i = first; i < first + kTogether; ++i) {
          const float centred =
              ptx::widen<Config::element>(c < 2 ? pairs_[i].x : pairs_[i].y, c % 2) - part(centres, c);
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
  /// Puts the centre in place of the hidden values among some of the thread's.
  DEVICE void hide(const Span& keys, const float4& centres) {
    const uint2 centre{ptx::pack<Config::element>(centres.x, centres.y),
                       ptx::pack<Config::element>(centres.z, centres.w)};
#pragma unroll
    for (int i = keys.first; i < keys.end; ++i) {
      if ((hidden_ >> lane() % 2 * 16 >> i & 1) != 0) pairs_[i] = centre;
    }
  }

  DEVICE void store_halves(const float (&x)[16][4]) const {
    u16* row = row_of<u16>(params_.value_bytes, tile_.batch, tile_.head, first_key_) + channel_;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const auto pair = [&](int c) { return ptx::pack<DType::float16>(x[i][c], x[i][c + 1]); };
      ptx::store_if(first_key_ + i < params_.scoring.sizes.keys, row + i * kChannels, {pair(0), pair(2)});
    }
  }

  DEVICE void store_bytes(const float (&x)[16][4]) const {
    const int matrix = int(tile_.batch * params_.key_heads.value + tile_.head);
    u16* row =
        row_of<u16>(params_.value_bytes, matrix, tile_.index, channel_) + u32(first_key_) % Config::tile_keys / 2;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto word = [&](int i) { return ptx::pack_float8(x[i][c], x[i + 1][c], x[i + 8][c], x[i + 9][c]); };
      *reinterpret_cast<uint4*>(row + c * Config::tile_keys / 2) = {word(0), word(2), word(4), word(6)};
    }
  }

  /// bfloat16 has so few values that their rounding errors would not average out over a long row. These 16 factors, all
  /// within its own rounding of 1, blur them. A thread has four of them.
  DEVICE float dither(int i) const { return 1 + (float(i % 4 * 4 + int(u32(first_key_) / 16 % 4)) - 7.5f) / 2048; }

  DEVICE static float part(const float4& four, int c) {
    const float parts[4] = {four.x, four.y, four.z, four.w};
    return parts[c];
  }

  const QuantiseParams& params_;
  Piece tile_;
  int first_key_, channel_;
  uint2 pairs_[16];
  u32 hidden_;  // a bit for each of the warp's keys
};

}  // namespace anyattn::kernels
