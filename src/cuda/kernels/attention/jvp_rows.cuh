// The parts of the forward-mode derivative that do not depend on how its products are made. It runs after the forward,
// whose lse spares it the online softmax. With dQ, dK and dV the tangents, for each tile of keys:
//
//   P = exp(scale Q K^T + mask - lse)     W = P * scale (dQ K^T + Q dK^T)     T += W V + P dV
//
// and at the end dlse = rowsum(W) / rowsum(P) and dO = (T - rowsum(W) O) / rowsum(P).
//
// An offset that the values share cancels in that difference. So the sums are of P and W as they were rounded, and O is
// read with its residual.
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
    }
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
    for (int i = 0; i < kMoved; ++i)
      moved[i] *= params_.scoring.scale * (Config::softcap ? fmaf(x[i], -x[i], 1.f) : 1.f);
    const bool masked = any_lane(TileWalk<Config>::needs_mask(visit, common_));
    work_.mask(params_).template apply<false>(x, transform, dense, masked, first_query, first_key);
#pragma unroll
    for (int i = 0; i < Scores::size; ++i) x[i] = ptx::exp2((x[i] - reference_[half_of(i)]) * kLog2e);
#pragma unroll
    for (int i = 0; i < kMoved; ++i)
      moved[i] = kHidesKeys ? ptx::select(x[i] == 0, 0.f, x[i] * moved[i]) : x[i] * moved[i];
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
      if (params_.tangent_lse != nullptr && thread_column() == 0 && query(half) < queries())
        params_.tangent_lse[i64(matrix()) * queries() + query(half)] = mean;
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
  /// A hidden key's weight is 0, which must not meet a NaN in the key or in its tangent.
  static constexpr bool kHidesKeys = Config::key_mask || Config::dense_mask || Config::banded;
  using Sum = Either<Config::element == DType::float32, double, float>;

  DEVICE int matrix() const { return work_.batch * params_.scoring.sizes.heads + work_.head; }
  DEVICE int queries() const { return params_.scoring.sizes.queries; }
  DEVICE int query(int half) const { return work_.first_query + row_ + thread_row() + 8 * half; }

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
  float top_[2] = {0x1p-30f, 0x1p-30f};         // below any row's largest P
  Sum weight_sum_[2] = {}, moved_sum_[2] = {};  // this thread's parts
};

}  // namespace anyattn::kernels
