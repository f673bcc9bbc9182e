// The parts of the forward-mode derivative that do not depend on how its products are made. It runs after the forward,
// whose lse spares it the online softmax. With dQ, dK and dV the tangents, for each tile of keys:
//
//   P = exp(scale Q K^T + mask - lse)     W = P * scale (dQ K^T + Q dK^T)     T += W V + P dV
//
// and at the end dlse = rowsum(W) / rowsum(P) and dO = (T - rowsum(W) O) / rowsum(P).
//
// An offset that the values share cancels in that difference. So the sums are of P and W as they were rounded, and O is
// read with its residual.
//
// A number that is taken from a row's tangents of the scores leaves dO as it is, and the nearer it is to dlse, the less
// cancels. In 16 bits, each row takes their mean in its first tile with any weight, which removes an offset that the
// keys share. Where that proves far off, as under a later sink, a second launch takes dlse itself.
#pragma once

#include "attention/forward_work.cuh"
#include "attention/jvp_params.hpp"

namespace anyattn::kernels {

/// A warp's 16 queries, whose P and W will be rounded to `Rounded`.
template <class Config, DType Rounded>
class JvpRows {
 public:
  static constexpr bool kScoresMove = Config::tangent_query || Config::tangent_key;
  using Scores = Fragment<Config::tile_keys>;
  using Tangent = Fragment<round_up(Config::value_size, 8)>;

  /// `row` counts from the start of the work tile.
  DEVICE JvpRows(const JvpParams& params, const ForwardWork<Config>& work, int row)
      : params_(params), work_(work), row_(row), common_(work.mask(params).common_keys(work.first_query + row)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lse = params.lse[i64(matrix()) * queries() + min(query(half), queries() - 1)];
      reference_[half] = lse == -infinity() ? 0.f : lse;
      has_shift_[half] = params.repeats;
      if (kShifts && params.repeats)
        shift_[half] = params.trials[i64(matrix()) * queries() + min(query(half), queries() - 1)].mean;
    }
  }

  /// Whether this is the second launch, and the first was good enough for the work tile. All its warps agree.
  DEVICE static bool is_done(const JvpParams& params, const ForwardWork<Config>& work) {
    if (!kShifts || !params.repeats) return false;
    const Sizes& sizes = params.scoring.sizes;
    const JvpTrial* trials = params.trials + i64(work.batch * sizes.heads + work.head) * sizes.queries;
    float excess = 0;
#pragma unroll
    for (int row = 0; row < Config::tile_queries; row += 32) {
      const int query = work.first_query + row + lane();
      if (query < min(work.first_query + Config::tile_queries, sizes.queries)) excess += trials[query].excess;
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) excess += __shfl_xor_sync(kAllLanes, excess, distance);
    return !any_lane(excess > 0);
  }

  DEVICE auto dense_tile(const Visit& visit) const {
    return work_.mask(params_).dense_tile(work_.first_query, visit, row_, Nothing{});
  }

  /// Turns Q K^T into P, and its tangent into W. It may call `rescale` with factors for the rows of T.
  template <class Dense, class Rescale>
  DEVICE void to_weights(Scores& x, Scores& moved, const Visit& visit, const Dense& dense, const Rescale& rescale) {
    const ScoreTransform<Config> transform(params_.scoring, work_.batch, work_.head);
    const int first_query = work_.first_query + row_;
    const int first_key = visit.tile * Config::tile_keys;
    transform.squash(x);
#pragma unroll
    for (int i = 0; i < kMoved; ++i) {
      const float slope = params_.scoring.scale * (Config::softcap ? fmaf(x[i], -x[i], 1.f) : 1.f);
      moved[i] = fmaf(moved[i], slope, -shift_[half_of(i)]);
    }
    const bool masked = any_lane(TileWalk<Config>::needs_mask(visit, common_));
    work_.mask(params_).template apply<false>(x, transform, dense, masked, first_query, first_key);
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) x[i] = ptx::exp2((x[i] - reference_[half_of(i)]) * kLog2e);
#pragma unroll
    for (int i = 0; i < (kHidesKeys ? kMoved : 0); ++i) moved[i] = ptx::select(x[i] == 0, 0.f, moved[i]);
    if (kShifts && any_lane(!has_shift_[0] || !has_shift_[1])) find_shifts(x, moved);
#pragma unroll
    for (int i = 0; i < kMoved; ++i) {
      const float weighted = x[i] * moved[i];
      if constexpr (kShifts) squares_[half_of(i)] = fmaf(weighted, moved[i], squares_[half_of(i)]);
      moved[i] = weighted;
    }
    if constexpr (Rounded == DType::float16) lift(x, moved, rescale);
    add_rows(weight_sum_, x);
    if constexpr (kScoresMove) add_rows(moved_sum_, moved);
    transform.template for_dropped<false, 0, Scores::size>(first_query, first_key, [&](int i) { x[i] = moved[i] = 0; });
  }

  /// Turns T into dO, and writes that and dlse.
  DEVICE void store(Tangent& tangent) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(float(weight_sum_[half]));
      const float normaliser = ptx::select(sum == 0, 0.f, 1 / sum);
      const float mean = quad_sum(float(moved_sum_[half])) * normaliser;
      const float factor = normaliser * ScoreTransform<Config>::kept_factor(params_.scoring);
      const float variance = fmaf(-mean, mean, quad_sum(squares_[half]));
      if (thread_column() == 0 && query(half) < queries()) {
        const i64 row = i64(matrix()) * queries() + query(half);
        if (params_.tangent_lse != nullptr) params_.tangent_lse[row] = mean + shift_[half];
        if (kShifts && !params_.repeats)
          params_.trials[row] = {mean + shift_[half], mean * mean - kToleratedSquare * variance};
      }
      for_each_output(min(query(half), queries() - 1), [&](int run, int j, float output) {
        float& element = tangent[4 * run + 2 * half + j];
        element = kScoresMove ? fmaf(output, -mean, element * factor) : element * factor;
      });
    }
    const Place place{work_.batch, work_.head, {work_.first_query + row_, queries()}, {0, Config::value_size}};
    store_fragment<Config::element, Config::aligned>(tangent, params_.tangent_output, place);
  }

 private:
  static constexpr int kMoved = kScoresMove ? Scores::size : 0;
  static constexpr bool kShifts = kScoresMove && Config::element != DType::float32;
  /// Of the shift's distance from dlse, in standard deviations. It lets the rounding of W count three times.
  static constexpr float kToleratedSquare = 8;
  /// A hidden key's weight is 0, which must not meet a NaN in the key or in its tangent.
  static constexpr bool kHidesKeys = Config::key_mask || Config::dense_mask || Config::banded;
  using Sum = Either<Config::element == DType::float32, double, float>;

  DEVICE int matrix() const { return work_.batch * params_.scoring.sizes.heads + work_.head; }
  DEVICE int queries() const { return params_.scoring.sizes.queries; }
  DEVICE int query(int half) const { return work_.first_query + row_ + thread_row() + 8 * half; }

  /// Until a row has any weight, its shift is 0 and has had no effect.
  DEVICE void find_shifts(const Scores& x, Scores& moved) {
    float weights[2] = {}, sums[2] = {};
#pragma unroll
    for (int i = 0; i < kMoved; ++i) {
      weights[half_of(i)] += x[i];
      sums[half_of(i)] = fmaf(x[i], moved[i], sums[half_of(i)]);
    }
    float found[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float weight = quad_sum(weights[half]), sum = quad_sum(sums[half]);
      found[half] = ptx::select(!has_shift_[half] && weight > 0, __fdividef(sum, weight), 0.f);
      shift_[half] += found[half];
      has_shift_[half] |= weight > 0;
    }
#pragma unroll
    for (int i = 0; i < kMoved; ++i) moved[i] -= found[half_of(i)];
  }

  /// P falls with the row's length, and a tangent may have any size. So in float16, a power of two brings the row's
  /// largest P or W so far near the top of the range. It cancels in the quotients.
  template <class Rescale>
  DEVICE void lift(Scores& x, Scores& moved, const Rescale& rescale) {
    float top[2] = {top_[0], top_[1]};
#pragma unroll
    for (int i = 0; i < Scores::size; ++i)
      top[half_of(i)] = fmaxf(top[half_of(i)], kScoresMove ? fmaxf(x[i], fabsf(moved[i])) : x[i]);
    float factor[2], change[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float power = __uint_as_float(__float_as_uint(quad_max(top[half])) & 0x7f800000);
      factor[half] = __fdividef(0x1p14f, power);
      change[half] = __fdividef(top_[half], power);
      top_[half] = power;
      weight_sum_[half] *= change[half];
      moved_sum_[half] *= change[half];
    }
    x.scale_rows(factor);
    if constexpr (kScoresMove) moved.scale_rows(factor);
    if (any_lane(change[0] != 1 || change[1] != 1)) rescale(change);
  }

  DEVICE static void add_rows(Sum (&sum)[2], const Scores& x) {
    float of_tile[2];
#pragma unroll
    for (int i = 0; i < Scores::size; i += 2) {
      float both = x[i] + x[i + 1];
      if constexpr (Rounded != DType::float32) {
        const u32 pair = ptx::pack<Rounded>(x[i], x[i + 1]);
        both = ptx::widen<Rounded>(pair, 0) + ptx::widen<Rounded>(pair, 1);
      }
      of_tile[half_of(i)] = column_of(i) == 0 ? both : of_tile[half_of(i)] + both;
    }
    sum[0] += of_tile[0];
    sum[1] += of_tile[1];
  }

  /// As OutputResidual::for_each.
  template <class Visitor>
  DEVICE void for_each_output(int query, const Visitor& f) const {
    const auto* row = row_of<Bits<Config::element>>(params_.output, work_.batch, work_.head, query);
    if constexpr (Config::element == DType::float32) {
#pragma unroll
      for (int i = 0; i < Tangent::size / 2; ++i) f(i / 2, i % 2, row[i / 2 * 8 + thread_column() + i % 2]);
    } else {
      OutputResidual<Config::element, Config::value_size>::for_each(row, params_.output_residual, matrix(), query,
                                                                    queries(), f);
    }
  }

  const JvpParams& params_;
  const ForwardWork<Config>& work_;
  int row_;
  Span common_;
  float reference_[2];
  float shift_[2] = {}, squares_[2] = {};  // the second is this thread's part of rowsum(W * W / P)
  bool has_shift_[2];
  float top_[2] = {0x1p-30f, 0x1p-30f};         // below any row's largest P
  Sum weight_sum_[2] = {}, moved_sum_[2] = {};  // this thread's parts
};

}  // namespace anyattn::kernels
