// Gathers the kernels of one operand format.
#pragma once

#include "cpu/attention/kernels/adjust.hpp"
#include "cpu/attention/kernels/dropout.hpp"
#include "cpu/attention/kernels/multiply.hpp"
#include "cpu/attention/kernels/pack.hpp"
#include "cpu/attention/kernels/residual.hpp"
#include "cpu/attention/kernels/softmax.hpp"

namespace anyattn::cpu {

/// Both tile sizes must be multiples of kPadding words.
template <class Format, int QueryTile, int KeyTile>
constexpr Kernels make_kernels(const char* arithmetic) {
  using V = typename Format::V;
  static_assert(QueryTile % (kPadding * Format::kPerWord) == 0 && KeyTile % (kPadding * Format::kPerWord) == 0);
  static_assert(QueryTile <= kMaxTile && KeyTile <= kMaxTile);
  return {
      .arithmetic = arithmetic,
      .query_tile = QueryTile,
      .key_tile = KeyTile,
      .lane_step = V::kLanes * Format::kPerWord,
      .values_per_word = Format::kPerWord,
      .enter = [] {},
      .leave = [] {},
      .pack = pack<Format>,
      .store = store<Format>,
      .add_tokens = add_tokens<V>,
      .store_residual = store_residual<V>,
      .add_residual_dots = add_residual_dots<V>,
      .multiply = multiply<Format>,
      .column_dots = column_dots<Format>,
      .divide_columns = divide_columns<V>,
      .apply_scale = apply_scale<V>,
      .apply_softcap = apply_softcap<V>,
      .apply_mask = apply_mask<Format>,
      .draw_dropout = draw_dropout<V>,
      .online_softmax = online_softmax<Format>,
      .average_gradients = average_gradients<V>,
      .softmax_gradient = softmax_gradient<Format>,
      .mask_gradient = mask_gradient<V>,
  };
}

}  // namespace anyattn::cpu
