#include "cuda/attention/make_tiles.hpp"

#include <bit>
#include <numeric>
#include <vector>

#include "core/error.hpp"
#include "cuda/attention/prepared_mask.hpp"

namespace anyattn::cuda {
namespace {

constexpr KernelFile kMakeTiles{"attention/visibility/make_tiles.cuh", "anyattn_make_tiles"};

ANYATTN_CONFIG(MakeTilesConfig, ANYATTN_MAKE_TILES_FIELDS);

static_assert(sizeof(kernels::MakeTilesParams) <= 4096);

/// The kernel gets the steps, and `params` their numbers and addresses.
Kernel kernel_for(const MaskProgram& program, int64_t block_keys, kernels::MakeTilesParams& params) {
  if (program.steps.size() > kernels::kMaxMaskSteps)
    fail<Unsupported>("the mask program has ", program.steps.size(), " steps, of at most ", kernels::kMaxMaskSteps);
  constexpr size_t kColumns = 9;
  std::vector<int> table;
  for (int place = 0, loads = 0; place < std::ssize(program.steps); ++place) {
    const anyattn_mask_step& given = program.given[place];
    const program::Step& step = program.steps[place];
    if (given.operation == ANYATTN_MASK_LOAD) {
      if (loads == kernels::kMaxMaskLoads) fail<Unsupported>("the mask program has more than ", loads, " loads");
      params.arrays[loads] = given.data;
    }
    const bool has_real = given.operation == ANYATTN_MASK_CONSTANT && given.type >= ANYATTN_MASK_FLOAT16;
    params.numbers[place] = has_real ? std::bit_cast<int64_t>(given.real) : given.integer;
    table.insert(table.end(),
                 {place, given.operation, given.type, step.a, step.b, step.c, loads, step.varies, int(step.is_shared)});
    loads += int(given.operation == ANYATTN_MASK_LOAD);
  }
  // Each word of a patch has its own copy of the steps, which takes registers and the compiler's time.
  const int most_words = program.steps.size() <= 100 ? 4 : program.steps.size() <= 200 ? 2 : 1;
  Kernel kernel(kMakeTiles, MakeTilesConfig{int(std::gcd(ceil_div(block_keys, 32), most_words))});
  kernel.set_table(std::move(table), kColumns);
  return kernel;
}

}  // namespace

void make_tiles(const MaskProgram& program, const TilesToMake& wanted, void* stream) {
  const Blocks& blocks = wanted.blocks;
  const int64_t lists = blocks.partial.size();
  if (lists == 0 || blocks.partial.width == 0 || blocks.tile_count == 0) return;
  const Card card = find_card(wanted.device.index, 0);
  if (card.architecture < 75) fail<Unsupported>("mask programs need an sm_75 card or a newer one");
  if (const auto why = compiler_objection(wanted.device.index)) fail<Unsupported>(*why);

  constexpr int64_t kBlocksPerMultiprocessor = 32;  // several waves, as the lists differ in length
  kernels::MakeTilesParams params{
      .lists = view_of_lists(blocks.partial),
      .first_tiles = blocks.first_tiles,
      .tiles = wanted.tiles,
      .tile_count = int(blocks.tile_count),
      .heads = int(blocks.heads()),
      .rows = int(blocks.rows),
      .columns = int(blocks.columns),
      .queries = int(wanted.queries),
      .keys = int(wanted.keys),
      .block_queries = int(blocks.queries),
      .block_keys = int(blocks.keys),
      .blocks_per_list = int(ceil_div(kBlocksPerMultiprocessor * card.multiprocessors, lists))};
  const Kernel kernel = kernel_for(program, blocks.keys, params);
  Launcher(wanted.device.index, card.architecture, stream)
      .launch(kernel, {lists * params.blocks_per_list, 32 * kernels::kMakeTilesWarps}, params);
}

std::string compile_tiles(const MaskProgram& program, int64_t block_keys, int device_index, int architecture) {
  kernels::MakeTilesParams params{};
  const Kernel kernel = kernel_for(program, block_keys, params);
  const int planned = find_card(device_index, architecture).architecture;
  return kernel.compile({planned, architecture != 0 ? architecture : real_architecture(device_index)});
}

}  // namespace anyattn::cuda
