// Turns a tile of dot products into scores: the scale, the soft cap and the mask.
#pragma once

#include "cpu/attention/kernels/math.hpp"
#include "cpu/attention/kernels/pack.hpp"

namespace anyattn::cpu {

/// Replaces each vector by function(scaled vector, key, lane).
template <class V, class Function>
ANYATTN_INLINE void transform_scaled(Scores& scores, const Function& function) {
  const Scores tile = scores;
  for (int key = 0; key < tile.keys; ++key) {
    for (int lane = 0; lane < tile.lanes; lane += V::kLanes) {
      float* place = at(tile.values, key, lane);
      function(V::load(place) * V::all(tile.scale), key, lane).store(place);
    }
  }
  scores.scale = 1;
}

template <class V>
void apply_scale(Scores& scores) {
  transform_scaled<V>(scores, [](V score, int, int) { return score; });
}

template <class V>
void apply_softcap(Scores& scores, float softcap, float* slopes) {
  const V cap = V::all(softcap);
  const Matrix slope_tile{slopes, scores.values.stride};
  transform_scaled<V>(scores, [&](V score, int key, int lane) {
    const V capped = soft_capped(score, cap);
    if (slopes != nullptr) {
      // `max` drops a NaN, which would otherwise reach the gradients from a hidden key.
      const V tangent = capped / cap;
      max(V::all(1) - tangent * tangent, V::all(0)).store(at(slope_tile, key, lane));
    }
    return capped;
  });
}

/// The mask's entries from (query, key) on, as terms to add. Queries outside the block see nothing.
template <class V, class T>
ANYATTN_INLINE V read_bias(const Block& mask, int query, int key) {
  if (query >= mask.rows) return V::all(-kInfinity);
  const V entries = read_words<Floats<V>, T>(mask, query, key);
  return sizeof(T) == 1 ? if_equal(entries, V::all(0), V::all(-kInfinity), V::all(0)) : entries;
}

template <class V, class T>
void apply_mask_as(Scores& scores, const Block mask) {
  const Scores tile = scores;
  const auto add = [&](V bias, int key, int lane) {
    float* place = at(tile.values, key, lane);
    // A choice and not just a sum, because a hidden key's score may be NaN.
    if_equal(bias, V::all(-kInfinity), bias, V::load(place) * V::all(tile.scale) + bias).store(place);
  };
  for (int first = 0; first < tile.keys; first += V::kLanes) {
    const int keys = lesser(V::kLanes, tile.keys - first);
    if (mask.row_stride == 0) {
      float biases[V::kLanes];
      read_bias<V, T>(mask, 0, first).store(biases);
      for (int i = 0; i < keys; ++i) {
        for (int lane = 0; lane < tile.lanes; lane += V::kLanes) add(V::all(biases[i]), first + i, lane);
      }
      continue;
    }
    for (int lane = 0; lane < tile.lanes; lane += V::kLanes) {
      V square[V::kLanes];
      ANYATTN_UNROLL
      for (int i = 0; i < V::kLanes; ++i) square[i] = read_bias<V, T>(mask, lane + i, first);
      V::transpose(square);
      for (int i = 0; i < keys; ++i) add(square[i], first + i, lane);
    }
  }
  scores.scale = 1;
}

template <class Format>
void apply_mask(Scores& scores, const Block& mask) {
  using V = typename Format::V;
  if (mask.dtype == DType::boolean) return apply_mask_as<V, uint8_t>(scores, mask);
  with_element<Floats<V>>(mask.dtype, [&](auto element) { apply_mask_as<V, decltype(element)>(scores, mask); });
}

}  // namespace anyattn::cpu
