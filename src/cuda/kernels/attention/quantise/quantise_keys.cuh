// Centres and quantises a run of keys, for a block with a warp for every 16 of them.
#pragma once

#include "attention/quantise/piece.cuh"
#include "attention/quantise/rotated_rows.cuh"
#include "attention/quantise/segment.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

/// What decides whether some keys can share a scale.
struct alignas(16) ScaleSummary {
  float largest = 1e-32f, smallest = infinity(), squares = 0, count = 0;

  DEVICE void add(const ScaleSummary& other) {
    *this = {fmaxf(largest, other.largest), fminf(smallest, other.smallest), squares + other.squares,
             count + other.count};
  }

  /// Sums over the block's rows.
  DEVICE void gather() {
    __shared__ float4 of_warps[kRunKeys / 16];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
      add({other(largest), other(smallest), other(squares), other(count)});
    }
    if (lane() == 0) of_warps[warp_in_group()] = {largest, smallest, squares, count};
    __syncthreads();
    *this = {};
#pragma unroll
    for (const float4& warp : of_warps) add({warp.x, warp.y, warp.z, warp.w});
  }

  /// 0 if sharing would more than double the error of all the keys, or make that of one 8 times as large.
  DEVICE float shared() const {
    const bool cheap = squares < infinity() && largest * largest * count <= 4 * squares && largest <= 8 * smallest;
    return cheap ? shortened(largest) : 0.f;
  }
};

struct QuantisedKeys {
  u32 bytes[4 * RowPairs<Config>::kSteps];
  float scales[2];
  float run_scale;

  /// Awaits the centres once the keys are on their way.
  DEVICE QuantisedKeys(const QuantiseParams& params, const Piece& piece, int first_key) {
    const auto [batch, head, run] = piece;
    const Scoring& scoring = params.scoring;
    const Sizes& sizes = scoring.sizes;
    RowPairs<Config> rows(global_rows(params.key, batch, head, first_key, sizes.keys));
    piece.prefetch_ahead(params.key, first_key + lane() / 2, lane() % 2 * (Config::head_size > 64 ? 64 : 0), params);
    const int keys[2] = {first_key + thread_row(), first_key + thread_row() + 8};
    const Vote votes[2] = {vote_of(scoring, batch, head, keys[0]), vote_of(scoring, batch, head, keys[1])};
    ptx::await_previous_kernel();

    const RowPairs<Config> shifts([&](int row, int channel) {
      return run_at(params.centres.key_shifts + piece.centres_of<Config::head_size>(first_key + row, params),
                    channel)[0];
    });
    rows.subtract(shifts);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (params.centred_key.data != nullptr && keys[half] < sizes.keys)
        rows.store(half, row_of<u16>(params.centred_key, batch, head, keys[half]));
    }

    const RotatedRows<Config> rotated(rows);
    ScaleSummary summary;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = scales[half] = rotated.own_scale(half);
      if (votes[half] != Vote::none) summary.add({own, own, votes[half] == Vote::veto ? infinity() : own * own, 1});
    }
    if constexpr (!Config::grad_weights) summary.gather();
    run_scale = Config::grad_weights ? 0.f : summary.shared();
    if (run_scale != 0) scales[0] = scales[1] = run_scale;
    rotated.round(scales, bytes);
    for (float& scale : scales) scale *= 1 / kCentredKeyFactor;
    run_scale *= 1 / kCentredKeyFactor;
  }

 private:
  /// A key's say in its run's scale. No key may change the rounding of another that is never seen beside it.
  enum class Vote { none, counts, veto };

  DEVICE static Vote vote_of(const Scoring& scoring, int batch, int head, int key) {
    if (key >= scoring.sizes.keys) return Vote::none;
    if constexpr (Config::packed) {
      const int* sequence_of = scoring.sequence_of + scoring.sizes.queries;
      if (sequence_of[key] != sequence_of[key / kRunKeys * kRunKeys]) return Vote::veto;
    }
    if (largest_bias(scoring, batch, head, key) != -infinity()) return Vote::counts;
    return Config::dense_mask ? Vote::veto : Vote::none;  // a query that was not asked may see it
  }
};

}  // namespace anyattn::kernels
