// What a block or warp of quantise_inputs.cuh works on.
#pragma once

#include "attention/quantise/params.hpp"
#include "common/view.cuh"
#include "ptx/copy.cuh"

namespace anyattn::kernels {

/// A piece of one head's tokens. Neighbouring pieces are of neighbouring heads, which most callers keep side by side.
struct Piece {
  int batch, head, index;

  DEVICE Piece(u32 number, const Divisor& heads, const Divisor& pieces_of_head)
      : batch(int(pieces_of_head.quotient(heads.quotient(number)))),
        head(int(heads.remainder(number))),
        index(int(pieces_of_head.remainder(heads.quotient(number)))) {}

  /// For a key head: where the Centres of a key start.
  template <int Width>
  DEVICE i64 centres_of(int key, const QuantiseParams& params) const {
    const Scoring& scoring = params.scoring;
    const int segment =
        Config::packed ? scoring.sequence_of[scoring.sizes.queries + min(key, scoring.sizes.keys - 1)] : batch;
    return (i64(segment) * params.key_heads.value + head) * round_up(Width, 8);
  }

  /// Brings a line into L2 for a later block. That keeps the memory busy while blocks wait for the centres, or compute
  /// in step. It takes a cache and a bandwidth as large as Hopper's.
  DEVICE void prefetch_ahead(const View& view, int key, int channel, const QuantiseParams& params) const {
    constexpr u32 kRowsAhead = 400 * kRunKeys;
    const int later = key + int(params.key_heads.quotient(kRowsAhead));
    if (kArchitecture == 90 && later < params.scoring.sizes.keys)
      ptx::prefetch_to_l2(row_of<u16>(view, batch, head, later) + channel);
  }
};

}  // namespace anyattn::kernels
