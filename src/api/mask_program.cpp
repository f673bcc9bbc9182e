// The mask programs' part of the C ABI.
#include "api/abi.hpp"
#include "cpu/attention/make_tiles.hpp"
#include "cuda/attention/make_tiles.hpp"

using namespace anyattn;

anyattn_status anyattn_make_tiles(const anyattn_mask_program* program, const anyattn_context* context) {
  return guarded([&] {
    const anyattn_mask_program raw = read_struct("program", program);
    const anyattn_context given = read_struct("context", context);
    const MaskProgram steps(raw);
    const TilesToMake wanted(raw);
    if (wanted.device.type == DeviceType::cpu) return cpu::make_tiles(steps, wanted, Executor(given.executor));
    cuda::make_tiles(steps, wanted, given.stream);
  });
}

anyattn_status anyattn_make_tiles_compile(const anyattn_mask_program* program, int32_t architecture,
                                          const char** report) {
  return guarded([&] {
    const anyattn_mask_program raw = read_struct("program", program);
    last_text() = cuda::compile_tiles(MaskProgram(raw), raw.block_keys, raw.device_index, architecture);
    required("report", report) = last_text().c_str();
  });
}
