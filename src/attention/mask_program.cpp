#include "attention/mask_program.hpp"

#include <algorithm>
#include <bit>

#include "attention/blocks.hpp"
#include "core/error.hpp"

namespace anyattn {
namespace {

constexpr size_t kTypeBytes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};

static_assert(int(program::Operation::select) == ANYATTN_MASK_SELECT);
static_assert(int(program::Type::float64) == ANYATTN_MASK_FLOAT64);

int operand_count(int operation) {
  if (operation <= ANYATTN_MASK_CONSTANT) return 0;
  return operation < ANYATTN_MASK_ADD ? 1 : operation < ANYATTN_MASK_SELECT ? 2 : 3;
}

void check_step(const anyattn_mask_step& step, int place) {
  const auto refuse = [&](const auto&... why) { fail("step ", place, " of the mask program ", why...); };
  const int operation = step.operation;
  if (operation < 0 || operation > ANYATTN_MASK_SELECT) refuse("has the unknown operation ", operation);
  if (step.type < 0 || step.type > ANYATTN_MASK_FLOAT64) refuse("has the unknown type ", step.type);
  for (const int operand : std::span(step.operands, operand_count(operation))) {
    if (operand < 0 || operand >= place) refuse("reads step ", operand, ", which does not come before it");
  }
  const bool needs_reals = operation >= ANYATTN_MASK_FLOOR && operation <= ANYATTN_MASK_LOG2;
  const bool needs_integers = operation >= ANYATTN_MASK_FLOOR_DIVIDE && operation <= ANYATTN_MASK_SHIFT_RIGHT;
  if (step.type >= ANYATTN_MASK_FLOAT16 ? needs_integers : needs_reals)
    refuse("needs ", needs_reals ? "a floating-point type" : "an integer type");
  if ((operation == ANYATTN_MASK_INDEX || operation == ANYATTN_MASK_LOAD) && step.integer < 1)
    refuse("indexes ", step.integer, " elements");
  if (operation == ANYATTN_MASK_LOAD &&
      (step.data == nullptr || std::bit_cast<uintptr_t>(step.data) % kTypeBytes[step.type] != 0))
    refuse("loads from an address that is null or not aligned to its type");
}

}  // namespace

MaskProgram::MaskProgram(const anyattn_mask_program& raw) {
  if (raw.steps == nullptr || raw.step_count < 1) fail("the mask program has no steps");
  given = {raw.steps, size_t(raw.step_count)};
  const auto share = [&](int place) { steps[place].is_shared = steps[place].varies == program::kByQuery; };
  for (const anyattn_mask_step& source : given) {
    check_step(source, int(steps.size()));
    const std::span operands(source.operands, operand_count(source.operation));
    program::Step step{program::Operation(source.operation), program::Type(source.type)};
    if (source.operation == ANYATTN_MASK_QUERY) step.varies = program::kByQuery;
    if (source.operation == ANYATTN_MASK_KEY) step.varies = program::kByKey;
    for (const int operand : operands) step.varies |= steps[operand].varies;
    if (step.varies == program::kByScore) std::ranges::for_each(operands, share);
    if (!operands.empty()) {
      step.a = operands.front();
      step.b = operands[operands.size() / 2];
      step.c = operands.back();
    }
    steps.push_back(step);
  }
  share(raw.step_count - 1);
}

TilesToMake::TilesToMake(const anyattn_mask_program& raw)
    : device{DeviceType(raw.device_type), raw.device_index},
      queries(raw.queries),
      keys(raw.keys),
      blocks(read_blocks(raw)),
      tiles(raw.tiles) {
  if (raw.device_type != ANYATTN_DEVICE_CPU && raw.device_type != ANYATTN_DEVICE_CUDA)
    fail<Unsupported>("mask programs run on the CPU and on CUDA devices, but device_type is ", raw.device_type);
  check_arrays(blocks);
  if (device.type == DeviceType::cpu) check_entries(blocks);
}

}  // namespace anyattn
