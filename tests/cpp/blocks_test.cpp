// Block lists on the cpu back end, against the dense mask that they stand for.
#include <algorithm>

#include "cpu_fixture.hpp"

namespace anyattn::test {
namespace {

/// Random lists for each head, which the samples share. The arrays have no room to spare.
struct Lists {
  Lists(TestCall& call, int64_t height, int64_t width)
      : height(height),
        width(width),
        rows((call.sizes.queries + height - 1) / height),
        columns((call.sizes.keys + width - 1) / width),
        words((width + 31) / 32) {
    const int64_t lists = call.sizes.heads * rows;
    full_counts = partial_counts = first_tiles = std::vector<int32_t>(lists);
    full = partial = std::vector<int32_t>(lists * columns, INT32_MAX);
    int32_t count = 0;
    for (int64_t list = 0; list < lists; ++list) {
      first_tiles[list] = count;
      for (auto column = int32_t(columns); column-- > 0;) {
        const int64_t kind = call.pick(3);
        if (kind == 0) full[list * columns + full_counts[list]++] = column;
        if (kind == 1) partial[list * columns + partial_counts[list]++] = column;
      }
      count += partial_counts[list];
    }
    tiles.resize(count * height * words);
    std::generate(tiles.begin(), tiles.end(), [&] { return uint32_t(call.random()); });
    call.options.block_queries = height;
    call.options.block_keys = width;
    call.options.full_blocks = {full_counts.data(), full.data(), 1, call.sizes.heads, columns};
    call.options.partial_blocks = {partial_counts.data(), partial.data(), 1, call.sizes.heads, columns};
    call.options.first_tiles = first_tiles.data();
    call.options.tiles = tiles.data();
    call.options.tile_count = count;
  }

  bool shows(const Index& at) const {
    const int64_t list = at[1] * rows + at[2] / height, key = at[3] % width;
    for (int64_t entry = 0; entry < columns; ++entry) {
      if (full[list * columns + entry] == at[3] / width) return true;
      if (partial[list * columns + entry] != at[3] / width) continue;
      return (tiles[((first_tiles[list] + entry) * height + at[2] % height) * words + key / 32] >> key % 32 & 1) != 0;
    }
    return false;
  }

  int64_t height, width, rows, columns, words;
  std::vector<int32_t> full_counts, full, partial_counts, partial, first_tiles;
  std::vector<uint32_t> tiles;
};

TEST_P(Cpu, RandomBlockLists) {
  constexpr std::array<int64_t, 6> kSides{5, 32, 44, 64, 128, 300};
  for (unsigned seed = 300; seed < 312; ++seed) {
    SCOPED_TRACE(seed);
    TestCall call = random_call(dtype(), seed);
    const int64_t height = kSides[call.pick(6)];
    const Lists lists(call, height, kSides[call.pick(6)]);
    call.set_mask(ANYATTN_BOOL, {1, call.sizes.heads, call.sizes.queries, call.sizes.keys},
                  [&](const Index& at) { return lists.shows(at); });
    const Results exact = exact_results(call), plain = plain_results(call);
    call.mask = {};
    run(call);
    expect_close("output", call.output, exact.output, plain.output, dtype());
    expect_close("grad_query", call.grad_query, exact.grad_query, plain.grad_query, dtype());
    expect_close("grad_key", call.grad_key, exact.grad_key, plain.grad_key, dtype());
    expect_close("grad_value", call.grad_value, exact.grad_value, plain.grad_value, dtype());
  }
}

TEST(Blocks, BadListsAreRefused) {
  const std::pair<const char*, void (*)(anyattn_problem&)> faults[] = {
      {"block_keys is 0", [](auto& p) { p.block_keys = 0; }},
      {"are for 1 samples and 3 heads", [](auto& p) { p.full_blocks.heads = 3; }},
      {"one is null", [](auto& p) { p.partial_blocks.indices = nullptr; }},
      {"one is null", [](auto& p) { p.first_tiles = nullptr; }},
      {"has room for 0", [](auto& p) { p.full_blocks.width = 0; }},
      {"blocks of keys", [](auto& p) { p.block_keys *= 2; }},
      {"has the bit tile", [](auto& p) { --p.tile_count; }},
  };
  for (const auto& [message, spoil] : faults) {
    TestCall call(ANYATTN_FLOAT32, {.heads = 2, .queries = 64, .keys = 64, .head_size = 8});
    const Lists lists(call, 8, 8);
    spoil(call.options);
    EXPECT_ANY_THROW(call.forward());
    EXPECT_NE(std::string(anyattn_last_error()).find(message), std::string::npos) << anyattn_last_error();
  }
}

TEST(MaskProgram, WritesTheListedTilesAndRefusesAnIndexOutOfRange) {
  constexpr int64_t kTokens = 300, kSide = 130, kWords = 5;
  std::vector<int16_t> documents(kTokens);
  for (int64_t token = 0; token < kTokens; ++token) documents[token] = int16_t(token / 47);
  anyattn_mask_step steps[] = {{ANYATTN_MASK_QUERY, ANYATTN_MASK_INT64},
                               {ANYATTN_MASK_KEY, ANYATTN_MASK_INT32},
                               {ANYATTN_MASK_LOAD, ANYATTN_MASK_INT16, {0}, kTokens, 0, documents.data()},
                               {ANYATTN_MASK_LOAD, ANYATTN_MASK_INT16, {1}, kTokens, 0, documents.data()},
                               {ANYATTN_MASK_EQUAL, ANYATTN_MASK_FLOAT32, {2, 3}}};
  const int32_t counts[] = {1, 0, 1}, indices[] = {1, 0, 2}, first_tiles[] = {0, 1, 2};
  std::vector<uint32_t> tiles(3 * kSide * kWords, 77);
  const anyattn_mask_program program{.size = sizeof program,
                                     .steps = steps,
                                     .step_count = 5,
                                     .queries = kTokens,
                                     .keys = kTokens,
                                     .block_queries = kSide,
                                     .block_keys = kSide,
                                     .partial_blocks = {counts, indices, 1, 1, 1},
                                     .first_tiles = first_tiles,
                                     .tiles = tiles.data(),
                                     .tile_count = 3};
  const anyattn_context context{.size = sizeof context};
  ASSERT_EQ(anyattn_make_tiles(&program, &context), ANYATTN_OK) << anyattn_last_error();
  for (int64_t query = 0; query < kTokens; ++query) {
    const int64_t row = query / kSide, left = indices[row] * kSide;
    for (int64_t key = 0; key < std::min(kSide, kTokens - left); ++key) {
      const uint32_t word = tiles[query * kWords + key / 32];
      ASSERT_TRUE(row == 1 ? word == 77 : (word >> key % 32 & 1) == (query / 47 == (left + key) / 47));
    }
  }
  steps[3].integer = kTokens - 1;
  EXPECT_EQ(anyattn_make_tiles(&program, &context), ANYATTN_INVALID_ARGUMENT);
  EXPECT_STREQ(anyattn_last_error(), "the mask program has an index out of range");
}

}  // namespace
}  // namespace anyattn::test
