// What the backward needs beyond the rounded output O, to find delta = rowsum(dO * O). Where the values share an offset
// or one key takes nearly all the weight, dP - delta cancels, and two roundings are what is left:
//
// - That of O. Each element gets a signed byte, in 1/256 of its last place. They lie as
//   [batch][head][run of 8 channels][query][8], so that a warp writes whole lines.
// - That of the weights that multiply V. O is divided by the sum of the unrounded ones, as it is in sampling, so a row
//   also gets the ratio of the two sums. Its 16 bits take the last bit of the row's first 16 bytes.
#pragma once

#include "common/fragment.cuh"

namespace anyattn::kernels {

/// What is needed once for each row of a fragment takes one register, if even lanes keep the upper row's and odd lanes
/// the lower's.
DEVICE float own_row(float upper, float lower) { return ptx::opaque(int(threadIdx.x)) % 2 == 0 ? upper : lower; }

/// The ratio of a row's two sums, less 1.
DEVICE float sums_ratio(float sum, float rounded_sum, bool has_both = true) {
  return ptx::select(has_both && rounded_sum > 0, __fdividef(sum - rounded_sum, rounded_sum), 0.f);
}

template <DType Element, int Width>
class OutputResidual {
 public:
  /// Writes a warp's 16 rows; `place.tokens` ends at the last query. `ratio` is that of the lane's `own_row`.
  template <int Columns>
  DEVICE static void store(const Fragment<Columns>& x, float ratio, void* memory, int matrix, const Place& place) {
    // Of every two blocks of the fragment, a lane ends up with one row's run.
    const u32 thread =
        ptx::opaque(int(threadIdx.x));  // or what follows from it is kept in registers through the main loop
    const int own_block = int(thread / 2 % 2);
    const bool lower = thread % 2 != 0;
    const int query = place.tokens.first + int(thread % 32 / 4 + thread % 2 * 8);
    const i64 queries = place.tokens.end;
    uint2* at =
        static_cast<uint2*>(memory) + (i64(matrix) * kRuns + place.channels.first / 8 + own_block) * queries + query;
    const int width = min(place.channels.end - place.channels.first, Columns);
#pragma unroll
    for (int block = 0; block < smaller(Columns / 8, kRuns); block += 2, at += 2 * queries) {
      const bool has_ratio = block == 0 && place.channels.first == 0;
      const auto word = [&](int j) { return j < smaller(Columns / 8, kRuns) ? four_bytes(x.x + 4 * j, has_ratio) : 0; };
      uint2 run = transposed(word(block), word(block + 1), own_block != 0, lower);
      if (has_ratio) run = with_ratio(run, own_block, ratio);
      ptx::store_if(query < place.tokens.end && 8 * (block + own_block) < width, at, run);
    }
  }

  /// The same for one run of one row.
  DEVICE static void store_run(const float (&x)[8], float ratio, void* memory, int matrix, int query, i64 queries,
                               int index) {
    const uint2 run{four_bytes(x, index < 2), four_bytes(x + 4, index < 2)};
    static_cast<uint2*>(memory)[(i64(matrix) * kRuns + index) * queries + query] =
        index < 2 ? with_ratio(run, index, ratio) : run;
  }

  /// A row's sum of dO * O, shared among four lanes. The whole warp must call it.
  DEVICE static float dot(const uint4* output, const uint4* grad_output, const void* memory, int matrix, int query,
                          i64 queries) {
    const uint2* residuals = static_cast<const uint2*>(memory) + i64(matrix) * kRuns * queries + query;
    float sum = 0;
    u32 bits = 0;
#pragma unroll 4
    for (int first = 0; first < kRuns; first += 4) {
      const int index = min(first + lane() % 4, kRuns - 1);  // no branch, so that the loads all start at once
      const uint4 o = output[index];
      const uint4 g = grad_output[index];
      uint2 run = residuals[index * queries];
      if (first == 0) bits = gather(run.x) | gather(run.y) << 4;
      if (first == 0 && index < 2) run = {run.x & ~kLastBits, run.y & ~kLastBits};
      const auto pair = [](u32 rounded, u32 bytes, u32 gradient) {
        const auto term = [&](int j) {
          const int refined =
              __float_as_int(ptx::widen<Element>(rounded, j)) + static_cast<signed char>(bytes >> 8 * j) * kStep;
          return __int_as_float(refined) * ptx::widen<Element>(gradient, j);
        };
        return term(0) + term(1);
      };
      const float part =
          (pair(o.x, run.x, g.x) + pair(o.y, run.x >> 16, g.y)) + (pair(o.z, run.y, g.z) + pair(o.w, run.y >> 16, g.w));
      sum += first + lane() % 4 < kRuns ? part : 0.f;
    }
    sum = quad_sum(sum);
    const u32 low = __shfl_sync(kAllLanes, bits, 1, 4);
    const auto ratio = short(__shfl_sync(kAllLanes, bits, 0, 4) << 8 | (kRuns > 1 ? low : 0));
    return fmaf(sum, float(ratio) * kRatioStep, sum);
  }

  /// Calls f(run, j, O) for the lane's two channels of each run of a row, as a fragment has them.
  template <class Visitor>
  DEVICE static void for_each(const u16* output, const void* memory, int matrix, int query, i64 queries,
                              const Visitor& f) {
    const uint2* residuals = static_cast<const uint2*>(memory) + i64(matrix) * kRuns * queries + query;
    const auto bits = [](const uint2& run) { return gather(run.x) | gather(run.y) << 4; };
    const float ratio = float(short(bits(residuals[0]) << 8 | (kRuns > 1 ? bits(residuals[queries]) : 0))) * kRatioStep;
#pragma unroll
    for (int index = 0; index < kRuns; ++index) {
      const u32 rounded = reinterpret_cast<const u32*>(output)[4 * index + lane() % 4];
      const u32 bytes =
          reinterpret_cast<const u16*>(residuals + index * queries)[lane() % 4] & ~(index < 2 ? kLastBits : 0);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float refined = __int_as_float(__float_as_int(ptx::widen<Element>(rounded, j)) +
                                             static_cast<signed char>(bytes >> 8 * j) * kStep);
        f(index, j, fmaf(refined, ratio, refined));
      }
    }
  }

 private:
  static constexpr int kRuns = ceil_div(Width, 8);
  static constexpr int kShift = Element == DType::bfloat16 ? 8 : 5;  // from last places of float32 to steps of a byte
  static constexpr int kStep = 1 << kShift;
  static constexpr float kRatioStep = Element == DType::bfloat16 ? 0x1p-23f : 0x1p-25f;
  static constexpr u32 kLastBits = 0x01010101;

  DEVICE static u32 four_bytes(const float* x, bool has_ratio) {
    const auto byte = [&](int i) {
      const float rounded = ptx::widen<Element>(ptx::pack<Element>(x[i & ~1], x[i | 1]), i % 2);
      return (__float_as_int(x[i]) - __float_as_int(rounded) + (has_ratio ? kStep : kStep / 2)) >> kShift;
    };
    return ptx::pack_bytes(byte(0), byte(1), byte(2), byte(3));
  }

  /// For the first two runs of a row.
  DEVICE static uint2 with_ratio(const uint2& run, int index, float ratio) {
    const int steps = __float2int_rn(ratio / kRatioStep);
    const int bits = min(max(steps, -32768), 32767) >> (8 - 8 * index);
    return {(run.x & ~kLastBits) | spread(bits), (run.y & ~kLastBits) | spread(bits >> 4)};
  }

  /// Four bits to the last bits of four bytes, and back.
  DEVICE static u32 spread(int bits) { return (bits & 15) * 0x00204081U & kLastBits; }
  DEVICE static u32 gather(u32 word) { return (word & kLastBits) * 0x01020408U >> 24; }

  /// Each lane of a quad gives its two bytes of four runs, and gets one whole run.
  DEVICE static uint2 transposed(u32 first, u32 second, bool upper, bool odd) {
    const u32 other = __shfl_xor_sync(kAllLanes, upper ? first : second, 2);
    const u32 low = upper ? other : first;
    const u32 high = upper ? second : other;
    const u32 got = __shfl_xor_sync(kAllLanes, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
    return {__byte_perm(low, got, odd ? 0x3254 : 0x5410), __byte_perm(high, got, odd ? 0x3276 : 0x7610)};
  }
};

}  // namespace anyattn::kernels
