// The mask hook: which tiles a kernel visits, and what the mask does to one score. Kernels know masks only through it.
#pragma once

#include "fragment.cuh"

namespace anyattn::kernels {

/// A tile of keys, and whether any of them is hidden, biased or past the end.
struct KeyTile {
  int index;
  bool partial;
};

/// The mask of one batch and head. Config gives `causal`, `key_mask` and `tile_keys`.
template <class Config>
class Mask {
 public:
  DEVICE Mask(const KeyMask& key_mask, const Sizes& sizes, int batch, int head)
      : key_mask_(key_mask), sizes_(sizes), row_(batch * key_mask.batch_stride + head * key_mask.head_stride) {}

  /// The first tile from `index` on that has a visible key; past the last tile if there is none.
  DEVICE KeyTile next_key_tile(int index) const {
    if constexpr (Config::key_mask) {
      const int entry = key_mask_.next_tile[i64(row_) * (key_mask_.tiles + 1) + index];
      return {entry >> 1, (entry & 1) != 0};
    } else {
      return {index, (index + 1) * Config::tile_keys > sizes_.keys};
    }
  }

  /// Queries below `query_end` see no key from this one on.
  DEVICE int key_end(int query_end) const {
    return Config::causal ? min(min(query_end, sizes_.queries), sizes_.keys) : sizes_.keys;
  }

  /// No query below this one sees a key from `first_key` on.
  DEVICE static int first_query(int first_key) { return Config::causal ? first_key : 0; }

  /// Whether positions alone hide some key below `key_end` from some query from `first_query` on.
  DEVICE static bool cuts(int first_query, int key_end) { return Config::causal && key_end - 1 > first_query; }

  /// What a key mask adds to each key's scores; -inf if the key is hidden.
  DEVICE const float* key_bias() const { return key_mask_.bias + i64(row_) * key_mask_.tiles * Config::tile_keys; }

  /// Turns a warp's products into masked scores. Its rows are queries and its columns keys, or the reverse if
  /// `Transposed`. A hidden score is replaced and not added to, so that a NaN in a hidden key goes nowhere.
  template <bool Transposed, int Columns>
  DEVICE void apply(Fragment<Columns>& x, float scale, int first_query, int first_key) const {
    const int query = first_query + (Transposed ? thread_column() : thread_row());
    const int key = first_key + (Transposed ? thread_row() : thread_column());
    // Each element compares these with constants, which takes no registers.
    const int lead = ptx::opaque(query - key);
    const int keys_left = ptx::opaque(sizes_.keys - key);
#pragma unroll
    for (int i = 0; i < Fragment<Columns>::size; ++i) {
      const int query_offset = Transposed ? column_of(i) : 8 * half_of(i);
      const int key_offset = Transposed ? 8 * half_of(i) : column_of(i);
      const float bias = Config::key_mask ? (key_bias() + key)[key_offset] : 0.f;
      const bool hidden = (Config::key_mask ? bias == -infinity() : key_offset >= keys_left) ||
                          (Config::causal && key_offset - query_offset > lead);
      x[i] = ptx::select(hidden, -infinity(), __fmaf_rn(x[i], scale, bias));
    }
  }

 private:
  const KeyMask& key_mask_;
  const Sizes& sizes_;
  int row_;
};

}  // namespace anyattn::kernels
