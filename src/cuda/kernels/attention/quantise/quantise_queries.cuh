// Quantises a warp's 16 queries into registers: in a forward's main kernel, or in quantise_inputs.cuh. The bits are the
// same, so the backward differentiates the weights that the forward used.
#pragma once

#include "attention/quantise/rotated_rows.cuh"

namespace anyattn::kernels {

template <class Config>
struct QuantisedQueries {
  static constexpr int kSteps = RowPairs<Config>::kSteps;
  u32 bytes[4 * kSteps];  // the left side of an int8 product
  float scales[2];        // of the thread's two rows

  /// `load` is as for RowPairs. Also writes the queries' lse_shift if that is wanted, from each row's first lane.
  /// Then calls any `also(rotated rows, their scales)`.
  template <class Params, class Load, class... Also>
  DEVICE QuantisedQueries(const Params& params, int batch, int head, int first_query, const Load& load,
                          const Also&... also) {
    const RowPairs<Config> rows(load);
    if (params.quantised.lse_shift != nullptr) write_shifts(rows, params, batch, head, first_query);
    const RotatedRows<Config> rotated(rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) scales[half] = rotated.own_scale(half);
    rotated.round(scales, bytes);
    (also(rotated, scales), ...);
    for (float& scale : scales) scale *= 1 / RotatedRows<Config>::kGain;
  }

  template <class Params>
  DEVICE QuantisedQueries(const Params& params, int batch, int head, int first_query)
      : QuantisedQueries(params, batch, head, first_query,
                         global_rows(params.query, batch, head, first_query, params.scoring.sizes.queries)) {}

 private:
  template <class Params>
  DEVICE static void write_shifts(const RowPairs<Config>& rows, const Params& params, int batch, int head,
                                  int first_query) {
    const Scoring& scoring = params.scoring;
    const Sizes& sizes = scoring.sizes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + thread_row() + 8 * half;
      const i64 at = centre_offset<Config::head_size, Config::packed>(scoring, batch, int(u32(head) / sizes.gqa_group),
                                                                      min(query, sizes.queries - 1));
      float dot = 0;
      rows.beside(half, params.centres.key + at, [&](u32 pair, float low, float high) {
        dot = __fmaf_rn(ptx::widen<Config::element>(pair, 0), low, dot);
        dot = __fmaf_rn(ptx::widen<Config::element>(pair, 1), high, dot);
      });
      dot = quad_sum(dot);
      if (thread_column() == 0 && query < sizes.queries)
        params.quantised.lse_shift[i64(batch * sizes.heads + head) * sizes.queries + query] = dot * scoring.scale;
    }
  }
};

}  // namespace anyattn::kernels
