// A warp's 16 queries or keys, on their way from 16 bits to int8.
#pragma once

#include "attention/quantise/quantised.cuh"
#include "ptx/mma.cuh"

namespace anyattn::kernels {

/// The 8 channels that RowPairs asks of a row. Written so, a row's runs share one address.
DEVICE const uint4* run_at(const u16* row, int channel) {
  return reinterpret_cast<const uint4*>(ptx::indivisible(row + channel % 32) + channel / 32 * 32);
}

/// The rows as they lie in memory. Of its two rows, a thread has 8 adjacent channels of every 32.
template <class Config>
struct RowPairs {
  static constexpr int kSteps = quantised_pairs(Config::head_size) / 16;
  u32 x[2][kSteps][4];

  /// `load(row, channel)` gives 8 channels.
  template <class Load>
  DEVICE explicit RowPairs(const Load& load) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int half = i / kSteps, step = i % kSteps;
      const uint4 run = inside(step) ? load(thread_row() + 8 * half, channel(step)) : uint4{};
      x[half][step][0] = run.x;
      x[half][step][1] = run.y;
      x[half][step][2] = run.z;
      x[half][step][3] = run.w;
    }
  }

  /// Calls f(pair, those two channels of the centre) for each pair of a row.
  template <class F>
  DEVICE void beside(int half, const float* centre, const F& f) const {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; i += 2) {
      const int step = i / 4;
      const float4 four =
          inside(step) ? *reinterpret_cast<const float4*>(centre + channel(step) + i % 4 * 2) : float4{};
      f(x[half][step][i % 4], four.x, four.y);
      f(x[half][step][i % 4 + 1], four.z, four.w);
    }
  }

  /// Centres the rows as PairCentre does. Unless sequences are packed, both have the same `shifts`.
  DEVICE void subtract(const RowPairs& shifts) {
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) {
      const int half = i % 2, step = i / 8, pair = i / 2 % 4;
      PairCentre<Config::element>(shifts.x[Config::packed ? half : 0][step][pair]).subtract_from(x[half][step][pair]);
    }
  }

  DEVICE void store(int half, u16* row) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const u32* run = x[half][step];
      if (inside(step)) *reinterpret_cast<uint4*>(row + channel(step)) = {run[0], run[1], run[2], run[3]};
    }
  }

 private:
  DEVICE static int channel(int step) { return 32 * step + lane() % 4 * 8; }
  DEVICE static bool inside(int step) {
    return 32 * step + 24 < Config::head_size || channel(step) < Config::head_size;
  }
};

/// Spreads each channel over all others, so that no single large one sets the scale: fixed random signs, a Hadamard
/// transform over the largest power of two that divides the padded width, and a reflection over the odd factor.
template <class Config>
class RotatedRows {
  static constexpr DType kElement = Config::element;
  static constexpr int kSteps = RowPairs<Config>::kSteps;
  static constexpr int kPairedSteps = kSteps & -kSteps;
  static constexpr int kSize = 16 * kSteps;

 public:
  /// What the rotation multiplies every dot product by.
  static constexpr float kGain = 32 * kPairedSteps;

  DEVICE explicit RotatedRows(const RowPairs<Config>& rows) {
    const u64 signs = (lane() & 2) != 0 ? ((lane() & 1) != 0 ? 0x9e3779b97f4a7c15 : 0xbf58476d1ce4e5b9)
                                        : ((lane() & 1) != 0 ? 0x94d049bb133111eb : 0xd6e8feb86659fd93);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      u32 pairs[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int pair = 4 * step + i / 2;
        pairs[i] = rows.x[i % 2][step][i / 2] ^ (u32(signs >> pair / 16 * 32) << pair % 16 & 0x80008000);
      }
      transform_32(x_ + 16 * step, pairs);
    }
#pragma unroll
    for (int distance = 16; distance < 16 * kPairedSteps; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if ((i & distance) == 0) butterfly(x_[i], x_[i + distance]);
      }
    }
    if constexpr (kPairedSteps < kSteps) reflect();
  }

  /// The smallest scale that fits a row. It is NaN if an element was not finite, as none is then.
  DEVICE float own_scale(int half) const {
    float largest = 1e-30f;
#pragma unroll
    for (int i = 2 * half; i < kSize; i += 4) largest = fmaxf(largest, fmaxf(fabsf(x_[i]), fabsf(x_[i + 1])));
    return shortened(__fmaf_rn(x_[2 * half], 0.f, __fmul_rn(quad_max(largest), 1.f / 127)));
  }

  /// Gives the left side of an int8 product, four registers a step.
  DEVICE void round(const float (&scales)[2], u32 (&bytes)[4 * kSteps]) const {
    const float inverse[2] = {__fdividef(1.f, scales[0]), __fdividef(1.f, scales[1])};
    const auto byte = [&](int i) { return __float_as_uint(__fmaf_rn(x_[i], inverse[half_of(i)], kIntegerZero)); };
    const auto pair = [&](int i) { return __byte_perm(byte(i), byte(i + 1), 0x40); };
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      bytes[i] = __byte_perm(pair(first), pair(first + 4), 0x5410);
    }
  }

  /// What rounding a row adds to its dot product with that row of `other`.
  DEVICE float rounding_error(int half, float scale, const RotatedRows& other) const {
    const float inverse = __fdividef(1.f, scale);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float rounded = __fadd_rn(__fmaf_rn(x_[i], inverse, kIntegerZero), -kIntegerZero);
      if (half_of(i) == half) sum = fmaf(fmaf(rounded, scale, -x_[i]), other.x_[i], sum);
    }
    return quad_sum(sum) / kGain;
  }

 private:
  DEVICE static void butterfly(float& a, float& b) {
    const float sum = __fadd_rn(a, b);
    b = __fadd_rn(a, -b);
    a = sum;
  }

  /// The Hadamard transform of 32 columns, from the left side of a product into its result.
  DEVICE static void transform_32(float* x, const u32* pairs) {
    if constexpr (kArchitecture >= 80 || kElement == DType::float16) {
      constexpr u32 kOnes = kElement == DType::bfloat16 ? 0x3f803f80 : 0x3c003c00;
      const auto negated_by = [](u32 pair, int row, int column) {
        return __popc(row & column) % 2 != 0 ? pair ^ 0x80008000 : pair;
      };
      const u32 entries = negated_by(kOnes, thread_column(), thread_row()) ^ u32(thread_row()) << 31;
#pragma unroll
      for (int i = 0; i < 16; ++i) x[i] = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int depth = i / 4 * 2, block = i % 4;
        const u32 right[2] = {negated_by(entries, depth, block), negated_by(entries, depth + 1, block)};
        ptx::mma<kElement>(x + 4 * block, pairs + 2 * depth, right);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) x[i] = ptx::widen<kElement>(pairs[i / 2], i % 2);
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int distance = 1 << i / 16;  // 2 is that of the two rows
        if (distance != 2 && (i % 16 & distance) == 0) butterfly(x[i % 16], x[i % 16 + distance]);
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int distance = 1 + i / 16;
        x[i % 16] = __fmaf_rn(x[i % 16], (lane() & distance) != 0 ? -1.f : 1.f,
                              __shfl_xor_sync(kAllLanes, x[i % 16], distance));
      }
    }
  }

  DEVICE void reflect() {
    constexpr int kStride = 16 * kPairedSteps;
#pragma unroll
    for (int first = 0; first < kStride; ++first) {
      float sum = x_[first];
#pragma unroll
      for (int i = first + kStride; i < kSize; i += kStride) sum = __fadd_rn(sum, x_[i]);
#pragma unroll
      for (int i = first; i < kSize; i += kStride) x_[i] = __fmaf_rn(sum, -2.f * kPairedSteps / kSteps, x_[i]);
    }
  }

  float x_[kSize];  // as in a Fragment
};

/// Reads the rows from `first` on for RowPairs. The last of the `tokens` stands for those past it.
DEVICE auto global_rows(const View& view, int batch, int head, int first, int tokens) {
  return [=, start = row_of<u16>(view, batch, head, 0), stride = view.token_stride](int row, int channel) {
    return __ldcs(run_at(start + min(first + row, tokens - 1) * stride, channel));
  };
}

}  // namespace anyattn::kernels
