// Reads a dense mask, with one block for each tile of the main kernel. Writes the tile's bits, and leaves its entry of
// the TileMap for map_mask.cuh.
#pragma once

#include "attention/visibility/dense_tile.cuh"
#include "attention/visibility/negligible.cuh"
#include "ptx/sync.cuh"

namespace anyattn::kernels {

class TileScanner {
  using Element = Bits<Config::mask_element>;
  static constexpr int kRunsInRow = Config::tile_keys / 16;
  static constexpr int kRuns = Config::tile_queries * kRunsInRow;
  static constexpr int kRunsOfThread = ceil_div(kRuns, kScanThreads);

  /// 16 keys of one query.
  union Run {
    uint4 vectors[sizeof(Element)];
    u32 words[4 * sizeof(Element)];
    Element elements[16];
  };

 public:
  DEVICE explicit TileScanner(const MapMaskParams& params)
      : params_(params),
        sizes_(params.scoring.sizes),
        line_(int(blockIdx.x / params.scoring.map.tiles)),
        tile_(int(blockIdx.x % params.scoring.map.tiles)),
        first_query_((Config::backward ? tile_ : line_ % params.lines) * Config::tile_queries),
        first_key_((Config::backward ? line_ % params.lines : tile_) * Config::tile_keys) {}

  DEVICE void run() const {
    __shared__ u16 bits[kRuns];
    Run runs[kRunsOfThread];
    if (params_.aligned && first_key_ + Config::tile_keys <= sizes_.keys) {
      load<true>(runs);
    } else {
      load<false>(runs);
    }
    [[maybe_unused]] const float cutoff =
        params_.row_tops != nullptr ? negligible_bias(params_, lowest_row_top()) : -infinity();
    bool visible = false;
    bool partial = false;
#pragma unroll
    for (int j = 0; j < kRunsOfThread; ++j) {
      if constexpr (Config::mask_element == DType::boolean) {
        const int keys_left = sizes_.keys - first_key_ - index(j) % kRunsInRow * 16;
        const u32 shown = bits_of(runs[j]) & ((1U << min(max(keys_left, 0), 16)) - 1);
        if (j * kScanThreads + threadIdx.x < kRuns) bits[index(j)] = u16(shown);
        visible |= shown != 0;
        partial |= shown != 0xffff;
      } else {
#pragma unroll
        for (const Element element : runs[j].elements) {
          const float bias = bias_of<Config::mask_element>(element);
          visible |= !(bias <= cutoff);
          partial |= bias != 0.f;
        }
      }
    }
    visible = __syncthreads_or(int(visible)) != 0;
    partial = __syncthreads_or(int(partial)) != 0;

    const TileMap& map = params_.scoring.map;
    if (map.lines != nullptr && threadIdx.x == 0)
      map.lines[i64(line_) * (2 * map.tiles + 1) + tile_] = visible ? 2 * tile_ + int(partial) : kHiddenTile;
    if (Config::bit_tiles && (map.lines == nullptr || (visible && partial))) write_bit_tile(bits);
  }

 private:
  DEVICE static int index(int j) { return min(j * kScanThreads + int(threadIdx.x), kRuns - 1); }

  /// Past the last query and the last key, those are read again.
  template <bool Wide>
  DEVICE void load(Run (&runs)[kRunsOfThread]) const {
    const View& mask = params_.scoring.mask;
    const int matrix = line_ / params_.lines;
#pragma unroll
    for (int j = 0; j < kRunsOfThread; ++j) {
      const int query = min(first_query_ + index(j) / kRunsInRow, sizes_.queries - 1);
      const int key = first_key_ + index(j) % kRunsInRow * 16;
      const Element* row = row_of<Element>(mask, matrix / params_.heads, matrix % params_.heads, query);
      if constexpr (Wide) {
#pragma unroll
        for (int i = 0; i < int(sizeof(Element)); ++i)
          runs[j].vectors[i] = reinterpret_cast<const uint4*>(row + key)[i];
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i) runs[j].elements[i] = row[min(key + i, sizes_.keys - 1) * mask.channel_stride];
      }
    }
  }

  /// Which of 16 bytes are not 0.
  DEVICE static u32 bits_of(const Run& run) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 word = run.words[i];
      bits |= ((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080) * 0x00204081U >> 28 << 4 * i;
    }
    return bits;
  }

  DEVICE float lowest_row_top() const {
    const float* tops = params_.row_tops + i64(line_ / params_.lines) * sizes_.queries;
    const int end = min(first_query_ + Config::tile_queries, sizes_.queries);
    float negated = -infinity();
    for (int query = first_query_ + lane(); query < end; query += 32) negated = fmaxf(negated, -tops[query]);
    return -warp_max(negated);
  }

  DEVICE static u32 word_of(const u16* bits, int strip, int word) {
    constexpr int kColumns = Config::backward ? Config::tile_queries : Config::tile_keys;
    u32 result = 0;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int column_block = min(4 * word + block, kColumns / 16 - 1);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = thread_row() + 8 * half_of(i);
        const int column = thread_column() + column_of(i);
        const u32 run = Config::backward ? bits[(16 * column_block + column) * kRunsInRow + strip]
                                         : bits[(16 * strip + row) * kRunsInRow + column_block];
        result |= (run >> (Config::backward ? row : column) & 1) << (8 * block + i);
      }
    }
    return result;
  }

  DEVICE void write_bit_tile(const u16* bits) const {
    constexpr int kStrips = (Config::backward ? Config::tile_keys : Config::tile_queries) / 16;
    constexpr int kWords = bit_words(Config::backward ? Config::tile_queries : Config::tile_keys);
    u32* words = params_.scoring.bit_tiles + i64(blockIdx.x) * (kStrips * kWords * 32) + lane();
    for (int at = int(threadIdx.x / 32); at < kStrips * kWords; at += kScanThreads / 32)
      words[32 * at] = word_of(bits, at / kWords, at % kWords);
  }

  const MapMaskParams& params_;
  const Sizes& sizes_;
  int line_, tile_, first_query_, first_key_;
};

extern "C" __global__ void __launch_bounds__(kScanThreads)
    anyattn_scan_tiles(const __grid_constant__ MapMaskParams params) {
  ptx::follow_previous_kernel();
  TileScanner(params).run();
}

}  // namespace anyattn::kernels
