#include "attention/blocks.hpp"

#include <limits>
#include <utility>

#include "core/error.hpp"

namespace anyattn {
namespace {

void check_range(const char* name, int64_t value, int64_t least) {
  if (value >= least && value <= std::numeric_limits<int32_t>::max()) return;
  fail(name, " is ", value, "; it must be at least ", least, " and below 2^31");
}

BlockLists read_lists(const char* name, const anyattn_block_lists& raw, int64_t batch, int64_t heads, int64_t rows) {
  check_range("the width of block lists", raw.width, 0);
  check_range("count_stride", raw.count_stride, 0);
  check_range("index_stride", raw.index_stride, 0);
  if (raw.batch == 0 && raw.heads == 0 && raw.counts == nullptr) return {};
  if ((raw.batch != 1 && raw.batch != batch) || (raw.heads != 1 && raw.heads != heads)) {
    fail("the lists of ", name, " blocks are for ", raw.batch, " samples and ", raw.heads, " heads, but the call has ",
         batch, " and ", heads, "; each must be 1 or the full size");
  }
  return {.counts = raw.counts,
          .indices = raw.indices,
          .batch = raw.batch,
          .heads = raw.heads,
          .rows = rows,
          .width = raw.width,
          .count_stride = raw.count_stride == 0 ? 1 : raw.count_stride,
          .index_stride = raw.index_stride == 0 ? raw.width : raw.index_stride};
}

void check_lists(const char* name, const BlockLists& lists, int64_t columns) {
  for (int64_t list = 0; list < lists.size(); ++list) {
    const int32_t count = lists.count(list);
    if (count < 0 || count > lists.width) {
      fail("row ", list % lists.rows, " of the block mask counts ", count, " ", name,
           " blocks, but its list has room for ", lists.width);
    }
    for (int32_t entry = 0; entry < count; ++entry) {
      if (const int32_t column = lists.column(list, entry); column < 0 || column >= columns) {
        fail("row ", list % lists.rows, " of the block mask lists the ", name, " block ", column, ", but there are ",
             columns, " blocks of keys");
      }
    }
  }
}

}  // namespace

std::optional<Blocks> read_blocks(const anyattn_problem& raw, const Problem& problem) {
  if (raw.block_queries == 0 && raw.block_keys == 0) {
    if (raw.full_blocks.counts == nullptr && raw.partial_blocks.counts == nullptr) return std::nullopt;
  }
  check_range("block_queries", raw.block_queries, 1);
  check_range("block_keys", raw.block_keys, 1);
  check_range("tile_count", raw.tile_count, 0);
  if (problem.visibility.mask.present() || problem.visibility.packing) {
    fail("block lists take no other attn_mask, and no packed sequences");
  }
  const int64_t rows = ceil_div(problem.queries, raw.block_queries);
  return Blocks{.queries = raw.block_queries,
                .keys = raw.block_keys,
                .rows = rows,
                .columns = ceil_div(problem.keys, raw.block_keys),
                .full = read_lists("full", raw.full_blocks, problem.batch, problem.heads, rows),
                .partial = read_lists("partial", raw.partial_blocks, problem.batch, problem.heads, rows),
                .first_tiles = raw.first_tiles,
                .tiles = raw.tiles,
                .tile_count = raw.tile_count};
}

Blocks read_blocks(const anyattn_mask_program& raw) {
  const anyattn_block_lists& lists = raw.partial_blocks;
  check_range("queries", raw.queries, 0);
  check_range("keys", raw.keys, 0);
  check_range("block_queries", raw.block_queries, 1);
  check_range("block_keys", raw.block_keys, 1);
  check_range("tile_count", raw.tile_count, 0);
  check_range("the batch of block lists", lists.batch, 0);
  check_range("the heads of block lists", lists.heads, 0);
  check_range("the number of lists for one row of blocks", lists.batch * lists.heads, 0);
  const int64_t rows = ceil_div(raw.queries, raw.block_queries);
  check_range("the number of block lists", lists.batch * lists.heads * rows, 0);
  return {.queries = raw.block_queries,
          .keys = raw.block_keys,
          .rows = rows,
          .columns = ceil_div(raw.keys, raw.block_keys),
          .partial = read_lists("partial", lists, lists.batch, lists.heads, rows),
          .first_tiles = raw.first_tiles,
          .tiles = raw.tiles,
          .tile_count = raw.tile_count};
}

void check_arrays(const Blocks& blocks) {
  for (const auto& [name, lists] : {std::pair{"full", blocks.full}, std::pair{"partial", blocks.partial}}) {
    if (lists.size() > 0 && (lists.counts == nullptr || (lists.indices == nullptr && lists.width > 0))) {
      fail("the lists of ", name, " blocks need both counts and indices, and one is null");
    }
  }
  if (blocks.tile_count == 0 && blocks.first_tiles == nullptr && blocks.tiles == nullptr) return;
  if (blocks.first_tiles == nullptr || (blocks.tiles == nullptr && blocks.tile_count > 0)) {
    fail("bit tiles need both first_tiles and tiles, and one is null");
  }
}

void check_entries(const Blocks& blocks) {
  check_lists("full", blocks.full, blocks.columns);
  check_lists("partial", blocks.partial, blocks.columns);
  for (int64_t list = 0; blocks.first_tiles != nullptr && list < blocks.partial.size(); ++list) {
    for (int32_t entry = 0; entry < blocks.partial.count(list); ++entry) {
      if (const int64_t tile = blocks.tile_of(list, entry); tile >= blocks.tile_count) {
        fail("row ", list % blocks.rows, " of the block mask has the bit tile ", tile, ", but there are ",
             blocks.tile_count);
      }
    }
  }
}

}  // namespace anyattn
