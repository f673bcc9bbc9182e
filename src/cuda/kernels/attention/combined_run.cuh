// Eight channels of an output row, as sums over some of its keys: how they merge, and how the whole is written.
#pragma once

#include "attention/output_residual.cuh"
#include "attention/params.hpp"
#include "attention/softmax.cuh"

namespace anyattn::kernels {

template <class Config>
struct CombinedRun {
  static constexpr int kRuns = ceil_div(Config::value_size, 8);  // in a row

  PartialRow row{-infinity(), 0, 0};
  float output[8] = {};

  /// From entry `at` of arrays that are laid out as Partials are.
  DEVICE static CombinedRun load(const PartialRow* rows, const float* outputs, auto at, int run) {
    const float4* source = reinterpret_cast<const float4*>(outputs) + 2 * (at * kRuns + run);
    const float4 low = source[0];
    const float4 high = source[1];
    return {rows[at], {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  /// Leaves `row` to the caller.
  DEVICE void store_output(float* outputs, auto at, int run) const {
    float4* destination = reinterpret_cast<float4*>(outputs) + 2 * (at * kRuns + run);
    destination[0] = {output[0], output[1], output[2], output[3]};
    destination[1] = {output[4], output[5], output[6], output[7]};
  }

  DEVICE void add(const CombinedRun& other) {
    const float reference = fmaxf(row.reference, other.row.reference);
    const float own = factor_under(reference);
    row = {reference, __fmul_rn(row.sum, own), __fmul_rn(row.rounded_sum, own)};
#pragma unroll
    for (float& x : output) x = __fmul_rn(x, own);
    add_lower(other);
  }

  /// For sums whose reference is no higher.
  DEVICE void add_lower(const CombinedRun& other) {
    const float factor = other.factor_under(row.reference);
    row.sum = __fmaf_rn(other.row.sum, factor, row.sum);
    row.rounded_sum = __fmaf_rn(other.row.rounded_sum, factor, row.rounded_sum);
#pragma unroll
    for (int i = 0; i < 8; ++i) output[i] = __fmaf_rn(other.output[i], factor, output[i]);
  }

  DEVICE CombinedRun of_lane(int distance) const {
    const auto fetch = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    CombinedRun other{{fetch(row.reference), fetch(row.sum), fetch(row.rounded_sum)}};
#pragma unroll
    for (int i = 0; i < 8; ++i) other.output[i] = fetch(output[i]);
    return other;
  }

  /// Writes the results, once the sums are over all keys.
  DEVICE void finish(const CombineParams& params, int batch, int head, int query, int run) {
    const int matrix = batch * params.heads + head;
    const i64 at = i64(matrix) * params.queries + query;
    const auto result = Softmax<Config::element>::finished(row.reference, row.sum);
    if (run == 0 && params.lse != nullptr) params.lse[at] = result.lse;
    if (run == 0 && params.lse_residual != nullptr) params.lse_residual[at] = result.lse_residual;
#pragma unroll
    for (float& x : output) x = __fmul_rn(x, result.normaliser * params.kept_factor);
    write(row_of<Bits<Config::element>>(params.output, batch, head, query), params, run);
    if constexpr (Config::residual) {
      OutputResidual<Config::element, Config::value_size>::store_run(
          output, sums_ratio(row.sum, row.rounded_sum), params.output_residual, matrix, query, params.queries, run);
    }
  }

 private:
  DEVICE float factor_under(float reference) const {
    return ptx::exp2((row.reference - (reference == -infinity() ? 0.f : reference)) * kLog2e);
  }

  DEVICE void write(Bits<Config::element>* start, const CombineParams& params, int run) const {
    if constexpr (Config::element == DType::float32) {
      if (params.aligned) return store_output(start, 0, run);
    } else if (params.aligned) {
      const auto pair = [&](int i) { return ptx::pack<Config::element>(output[i], output[i + 1]); };
      reinterpret_cast<uint4*>(start)[run] = {pair(0), pair(2), pair(4), pair(6)};
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * run + i < Config::value_size) start[(8 * run + i) * params.output.channel_stride] = rounded(output[i]);
    }
  }

  DEVICE static Bits<Config::element> rounded(float x) {
    if constexpr (Config::element == DType::float32) {
      return x;
    } else {
      return u16(ptx::pack<Config::element>(x, x));
    }
  }
};

}  // namespace anyattn::kernels
