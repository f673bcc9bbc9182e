// Quantises a warp's 16 rows of dO, for V dO^T in int8.
//
// Where one key takes most of the weight, dP - delta cancels only if both have the same rounded dO. So the lse_shift,
// which is taken off delta, is dO . centre less what the rounding adds to dO . (O - centre).
#pragma once

#include "attention/quantise/piece.cuh"
#include "attention/quantise/quantise_queries.cuh"

namespace anyattn::kernels {

DEVICE QuantisedQueries<Config> quantised_grad_output(const QuantiseParams& params, int batch, int head, int first) {
  const Sizes& sizes = params.scoring.sizes;
  RowPairs<Config> output(global_rows(params.value, batch, head, first, sizes.queries));
  const auto correct_shifts = [&](const RotatedRows<Config>& grad_output, const float(&scales)[2]) {
    const RowPairs<Config> shifts([&](int row, int channel) {
      const i64 at = centre_offset<Config::head_size, Config::packed>(
          params.scoring, batch, int(u32(head) / sizes.gqa_group), min(first + row, sizes.queries - 1));
      return run_at(params.centres.key_shifts + at, channel)[0];
    });
    output.subtract(shifts);
    const RotatedRows<Config> centred(output);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float error = grad_output.rounding_error(half, scales[half], centred) / kCentredKeyFactor;
      const int query = first + thread_row() + 8 * half;
      if (thread_column() == 0 && query < sizes.queries)
        params.quantised.lse_shift[i64(batch * sizes.heads + head) * sizes.queries + query] -= error;
    }
  };
  return {params, batch, head, first, global_rows(params.query, batch, head, first, sizes.queries), correct_shifts};
}

}  // namespace anyattn::kernels
