// Reads a BlockTable: which keys a query sees, and a warp's part of a tile, in the form of dense_tile.cuh.
#pragma once

#include "attention/visibility/dense_tile.cuh"

namespace anyattn::kernels {

/// For one batch and head.
class BlockMatrix {
 public:
  DEVICE BlockMatrix(const Scoring& scoring, int batch, int head)
      : table_(scoring.blocks),
        sizes_(scoring.sizes),
        kinds_(table_.kinds +
               i64(batch * table_.batch_stride + head * table_.head_stride) * (table_.rows + 1) * table_.columns) {}

  DEVICE int* row(int index) const { return kinds_ + i64(index) * table_.columns; }
  DEVICE int* witnesses() const { return row(table_.rows); }

  /// Bit i of `bits[j]` says whether `queries[j]` sees the key `first_key + i`, for i below `count`, which is at most
  /// 32. Past the last query that one is read again, and keys past the last may have any bit.
  template <int Queries>
  DEVICE void read(u32 (&bits)[Queries], const int (&queries)[Queries], int first_key, int count) const {
#pragma unroll
    for (u32& word : bits) word = 0;
#pragma unroll 1
    for (int done = 0; done < min(count, sizes_.keys - first_key);) {
      const u32 column = table_.keys.quotient(first_key + done);
      const u32 key = first_key + done - column * table_.keys.value;
      const u32 run = min(table_.keys.value - key, 32 - key % 32);
      int kinds[Queries];
      u32 words[Queries];
#pragma unroll
      for (int j = 0; j < Queries; ++j)
        kinds[j] = row(int(table_.queries.quotient(min(queries[j], sizes_.queries - 1))))[column];
#pragma unroll
      for (int j = 0; j < Queries; ++j) {
        const i64 line =
            i64(kinds[j]) * table_.queries.value + table_.queries.remainder(min(queries[j], sizes_.queries - 1));
        words[j] = ptx::load_word_if(kinds[j] >= 0, table_.tiles + line * ((table_.keys.value + 31) / 32) + key / 32);
      }
#pragma unroll
      for (int j = 0; j < Queries; ++j)
        bits[j] |= ((kinds[j] == kFullBlock ? ~0U : words[j] >> key % 32) & ~0U >> (32 - run)) << done;
      done += int(run);
    }
  }

 private:
  const BlockTable& table_;
  const Sizes& sizes_;
  int* kinds_;
};

/// Each lane reads a run of keys for two queries, and the warp then hands each bit to the lane that has its score.
template <int Columns, bool Transposed>
struct BlockTile {
  static_assert(Columns <= (Transposed ? 64 : 128));
  static constexpr bool kQuick = true;
  bool partial;
  u32 words[bit_words(Columns)] = {};

  DEVICE BlockTile(bool is_partial, const Scoring& scoring, int batch, int head, int first_query, int first_key)
      : partial(is_partial) {
    if (!partial) return;
    const int own = ptx::opaque(lane());  // or what depends on it is hoisted out of the main loop, and spills
    const BlockMatrix matrix(scoring, batch, ptx::opaque(head));
    u32 bits[2];
    if constexpr (Transposed) {
      matrix.read(bits, {first_query + 2 * own, first_query + 2 * own + 1}, first_key, 2 * own < Columns ? 16 : 0);
      const u32 both = __byte_perm(bits[0], bits[1], 0x5410);
#pragma unroll
      for (int j = 0; j < Columns / 8; ++j)
        words[0] |= (__shfl_sync(kAllLanes, both, 4 * j + own % 4) >> own / 4 & 0x01010101) << j;
    } else {
      matrix.read(bits, {first_query + own / 4, first_query + own / 4 + 8}, first_key + own % 4 * 32,
                  min(Columns - own % 4 * 32, 32));
#pragma unroll
      for (int j = 0; j < 2 * ceil_div(Columns, 32); ++j)
        words[j / 4] |= (__shfl_sync(kAllLanes, bits[j % 2], j / 2, 4) >> own % 4 * 2 & 0x03030303) << j % 4 * 2;
    }
  }

  template <int From, int To, class Visitor>
  DEVICE void for_each(const Visitor& f) const {
#pragma unroll
    for (int i = From; i < To; ++i) {
      const int bit = Transposed ? i / 4 + 8 * half_of(i) + 16 * (i % 2) : i / 4 % 4 * 8 + i / 16 % 2 * 4 + i % 4;
      f(i, MaskBit{words[i / 32], 1U << bit});
    }
  }
};

}  // namespace anyattn::kernels
