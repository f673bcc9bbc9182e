// Makes the FP8 values. A thread takes 16 keys of 4 channels.
//
// An 8-bit operand must have the summed axis along its rows, so each tile of keys is stored transposed. Within every
// 16, the keys are in the order in which a thread holds their weights.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "attention/quantise/segment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

class ValuePatch {
  static constexpr int kQuads = round_up(Config::value_size, 8) / 4;

 public:
  /// Neighbouring threads take 32 adjacent keys, and so write whole sectors.
  DEVICE ValuePatch(const QuantiseValuesParams& params, i64 thread) : params_(params), scoring_(params.scoring) {
    const u32 key_heads = scoring_.sizes.heads / scoring_.sizes.gqa_group;
    const u32 strip = u32(thread / (2 * kQuads));
    const u32 strips_of_head = params.tiles * (Config::tile_keys / 32);
    channel_ = int(thread / 2 % kQuads) * 4;
    key_head_ = int(strip % key_heads);
    first_key_ = int(strip / key_heads % strips_of_head) * 32 + int(thread % 2) * 16;
    batch_ = int(strip / key_heads / strips_of_head);
    matrix_ = int(batch_ * key_heads + key_head_);
  }

  DEVICE bool exists() const { return batch_ < scoring_.sizes.batch; }

  DEVICE void round() const {
    float x[16][4];
    load(x);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = *reinterpret_cast<const float4*>(params_.centres.value_reach + offset(i));
      const float reach[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        x[i][c] *= __fdividef(kLargestFloat8, fmaxf(reach[c], 1e-30f)) * dither(i);
        if constexpr (Config::packed) x[i][c] = fmaxf(x[i][c], -kLargestFloat8);  // an overflow's NaN would spread
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const auto word = [&](int i) { return ptx::pack_float8(x[i][c], x[i + 1][c], x[i + 8][c], x[i + 9][c]); };
      u16* row = row_of<u16>(params_.result, matrix_, first_key_ / Config::tile_keys, channel_ + c);
      *reinterpret_cast<uint4*>(row + first_key_ % Config::tile_keys / 2) = {word(0), word(2), word(4), word(6)};
    }
  }

 private:
  /// bfloat16 has so few values that their rounding errors would not average out over a long row. These factors, all
  /// within its own rounding of 1, blur them.
  DEVICE static constexpr float dither(int i) { return 1 + (float(i) - 7.5f) / 2048; }

  DEVICE int key(int i) const { return min(first_key_ + i, scoring_.sizes.keys - 1); }

  DEVICE i64 offset(int i) const {
    return centre_offset<Config::value_size, Config::packed>(scoring_, batch_, key_head_,
                                                             scoring_.sizes.queries + key(i)) +
           channel_;
  }

  /// Centred, with zeros for hidden keys.
  DEVICE void load(float (&x)[16][4]) const {
    uint2 pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i)
      pairs[i] = *reinterpret_cast<const uint2*>(row_of<u16>(params_.value, batch_, key_head_, key(i)) + channel_);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 four = *reinterpret_cast<const float4*>(params_.centres.value + offset(i));
      const float centre[4] = {four.x, four.y, four.z, four.w};
      const bool kept = key(i) == first_key_ + i && largest_bias(scoring_, batch_, key_head_, key(i)) != -infinity();
#pragma unroll
      for (int c = 0; c < 4; ++c)
        x[i][c] = kept ? ptx::widen<Config::element>(c < 2 ? pairs[i].x : pairs[i].y, c % 2) - centre[c] : 0.f;
    }
  }

  const QuantiseValuesParams& params_;
  const Scoring& scoring_;
  int batch_, key_head_, matrix_, first_key_, channel_;
};

extern "C" __global__ void __launch_bounds__(128)
    anyattn_quantise_values(const __grid_constant__ QuantiseValuesParams params) {
  // Backwards, to start with what column_stats.cuh left in L2.
  const ValuePatch patch(params, i64(gridDim.x - 1 - blockIdx.x) * 128 + threadIdx.x);
  ptx::follow_previous_kernel();
  if (patch.exists()) patch.round();
}

}  // namespace anyattn::kernels
