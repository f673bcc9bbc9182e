// The arguments and Config fields that say which keys a query sees, and how a product becomes a score.
#pragma once

#include "attention/dropout.hpp"
#include "common/params.hpp"

#define ANYATTN_HEAD_FIELDS(X)       \
  X(DType, element, DType::bfloat16) \
  X(int, head_size, 72)              \
  X(int, value_size, 72)

#define ANYATTN_MASK_FIELDS(X)                                      \
  X(bool, key_mask, true)                                           \
  X(bool, dense_mask, false)                                        \
  X(DType, mask_element, DType::boolean)                            \
  X(bool, bit_tiles, false)                                         \
  X(bool, packed, false)                                            \
  X(bool, banded, true)                                             \
  X(bool, block_mask, false)   /* the dense mask is a BlockTable */ \
  X(bool, whole_blocks, false) /* and no tile is partial */

#define ANYATTN_SCORE_FIELDS(X) \
  X(bool, softcap, false)       \
  X(bool, dropout, false)

#define ANYATTN_MAKE_TILES_FIELDS(X) X(int, words, 2) /* of a row of a patch; it divides those of a tile's */

namespace anyattn::kernels {

struct Sizes {
  int batch, heads, gqa_group;  // gqa_group: query heads for each key head
  int queries, keys;
};

/// Lists the tiles that a mask leaves visible. A line runs along the axis that a kernel loops over. It holds
/// `tiles + 1` counts of the visible tiles before each tile, then 2 * index + (it needs masking) for each visible one.
struct TileMap {
  int* lines;  // null if every tile needs masking
  int tiles;
  int batch_stride, head_stride;  // in lines; a dense mask has one line for each tile of the other axis
};

/// What stands for the entry of a hidden tile, until map_mask.cuh has counted the others.
constexpr int kHiddenTile = -1;

/// A bit tile says which scores of a partial tile are visible, in the order of the main kernel's fragments: each 16
/// rows have this many words for each lane, as [word][lane], and bit i of a lane's words is its element i.
constexpr int bit_words(int columns) { return (columns + 63) / 64; }

constexpr int kScanThreads = 256;

/// A block mask, as one matrix for each sample and head that may differ. Its `rows` say of each block that it is hidden
/// or full, or give its bit tile. One more row has each column's witness: a row that lists it, or -1.
struct BlockTable {
  int* kinds = nullptr;
  const unsigned* tiles = nullptr;  // the caller's, as anyattn.h lays them out
  int* drawn = nullptr;             // counts the forward's work tiles, from 0
  Divisor queries{1}, keys{1};      // in a block
  int rows = 0, columns = 0;
  int batch_stride = 0, head_stride = 0;  // in matrices
};

constexpr int kHiddenBlock = -1, kFullBlock = -2;
constexpr int kBlockWarps = 8;

/// The caller's offsets of packed sequences, and the faults that turn results into NaN.
struct Packing {
  const int* query_starts;
  const int* key_starts;
  int sequences;
  int* bad_offsets;  // null unless sequences are packed
  int* bad_values;   // for each sequence and key head: whether a value is not finite; see copy_finite.cuh
};

/// Everything that turns products into weights.
struct Scoring {
  float scale, softcap;
  Sizes sizes;
  int left, right;  // the band
  Packing packing;
  const Span* keys_of_query;  // these three for packed sequences
  const Span* queries_of_key;
  const int* sequence_of;  // each query's, then each key's
  View mask;
  float* key_bias;  // a key mask as [line][tiles * keys a tile]: -inf for a hidden key and past the last one
  TileMap map;
  Dropout dropout;
  const unsigned long long* dropout_seed;
  unsigned* bit_tiles;  // [line][tile]
  View biases;          // an additive dense mask, in rows aligned to 16 bytes
  bool heads_outer;     // whether the forward takes all of a head's batch together, for its biases to stay in L2
  BlockTable blocks;
};

/// The largest squared lengths of a query and of a key that one block has seen.
struct Norms {
  float query, key;
};

struct MeasureNormsParams {
  View query, key;
  Sizes sizes;
  Norms* norms;  // one for each block
};

struct MapMaskParams {
  Scoring scoring;
  int heads, lines;  // lines: for each batch and head; heads: 1 if the mask is broadcast over them
  int tile_keys;
  bool aligned;        // whether the mask has adjacent keys, in rows that start at multiples of 16 bytes
  const Norms* norms;  // if not null, a key whose bias leaves it no weight counts as hidden
  int norm_count;
  float* row_tops;  // with norms and a dense mask: [batch][heads][queries]
};

/// See anyattn_block_lists.
struct BlockListView {
  const int* counts;  // null without lists
  const int* indices;
  int batch_stride, head_stride;  // in matrices
  int width, count_stride, index_stride;
};

struct MapBlocksParams {
  Scoring scoring;
  BlockListView full, partial;
  const int* first_tiles;
  int tile_count;
  int heads, lines, witnesses;  // the last two for each matrix
  int tile_queries, tile_keys;
  bool backward;
};

constexpr int kMaxMaskSteps = 384, kMaxMaskLoads = 64;  // a kernel's arguments have 4 KiB
constexpr int kMakeTilesWarps = 4;

struct MakeTilesParams {
  BlockListView lists;
  const int* first_tiles;
  unsigned* tiles;
  int tile_count;
  int heads, rows, columns;
  int queries, keys, block_queries, block_keys;
  int blocks_per_list;
  i64 numbers[kMaxMaskSteps];  // each step's integer, or the bits of its double
  const void* arrays[kMaxMaskLoads];
};

struct CopyFiniteParams {
  View source, destination;
  Scoring scoring;
  int heads, tokens, runs;  // runs: of 16 bytes, in a row
  bool values;
};

struct FindSpansParams {
  Scoring scoring;
  Span* spans;  // the queries', then the keys'
  int* sequence_of;
};

}  // namespace anyattn::kernels
