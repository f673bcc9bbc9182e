#include "mask_program.hpp"

#include <nanobind/stl/array.h>

#include <bit>
#include <vector>

#include "devices.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

using Pair = std::array<int64_t, 2>;

std::vector<anyattn_mask_step> read_steps(const nb::list& given) {
  std::vector<anyattn_mask_step> steps;
  for (const nb::handle item : given) {
    const auto fields = nb::cast<nb::tuple>(item);
    const auto integer = [&](size_t place) { return nb::cast<int32_t>(fields[place]); };
    anyattn_mask_step step{integer(0), integer(1), {integer(2), integer(3), integer(4)}};
    const nb::object number = fields[5];
    if (step.operation == ANYATTN_MASK_LOAD) {
      step.integer = nb::cast<int64_t>(number.attr("numel")());
      step.data = std::bit_cast<const void*>(nb::cast<uintptr_t>(number.attr("data_ptr")()));
    } else if (nb::isinstance<nb::float_>(number)) {
      step.real = nb::cast<double>(number);
    } else {
      step.integer = nb::cast<int64_t>(number);
    }
    steps.push_back(step);
  }
  return steps;
}

anyattn_mask_program program_of(const std::vector<anyattn_mask_step>& steps) {
  return {.size = sizeof(anyattn_mask_program), .steps = steps.data(), .step_count = int32_t(steps.size())};
}

/// `lists` are a Call's partial blocks.
bool make_tiles(const nb::list& given, nb::handle lists, nb::handle tiles, const Pair& size, const Pair& lengths) {
  TensorReader reader(true);
  const anyattn_tensor view = reader.read("partial_blocks", lists, 4);
  if (view.device_type == ANYATTN_DEVICE_OTHER) return false;
  const int64_t pitch = view.shape[3], rows = (lengths[0] + size[0] - 1) / size[0], count = int64_t(nb::len(tiles));
  const auto* counts = static_cast<const int32_t*>(
      reader.buffer("partial_blocks", lists, kInt32, view.shape[0] * view.shape[1] * rows * pitch, view));
  const std::vector<anyattn_mask_step> steps = read_steps(given);
  anyattn_mask_program program = program_of(steps);
  program.device_type = view.device_type;
  program.device_index = view.device_index;
  program.queries = lengths[0];
  program.keys = lengths[1];
  program.block_queries = size[0];
  program.block_keys = size[1];
  program.partial_blocks = {counts, counts + 2, view.shape[0], view.shape[1], pitch - 2, pitch, pitch};
  program.first_tiles = counts + 1;
  program.tiles =
      static_cast<uint32_t*>(reader.buffer("tiles", tiles, kInt32, count * size[0] * ((size[1] + 31) / 32), view));
  program.tile_count = count;
  if (view.device_type == ANYATTN_DEVICE_CUDA) torch.locate_nvrtc();
  const anyattn_status status = Launch(lists, view).run(anyattn_make_tiles, program);
  if (status == ANYATTN_RUNTIME_ERROR) check(status);
  return status == ANYATTN_OK;
}

const char* compile_tiles(const nb::list& given, int64_t block_keys, int32_t architecture) {
  const std::vector<anyattn_mask_step> steps = read_steps(given);
  anyattn_mask_program program = program_of(steps);
  program.block_keys = block_keys;
  const char* report = nullptr;
  torch.locate_nvrtc();
  check(without_gil(anyattn_make_tiles_compile, &program, architecture, &report));
  return report;
}

}  // namespace

void define_mask_program(nb::module_& module) {
  module.def("make_tiles", make_tiles);
  module.def("compile_tiles", compile_tiles);
}

}  // namespace anyattn::python
