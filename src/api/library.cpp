// The entry points that belong to no operator.
#include "api/abi.hpp"
#include "core/paths.hpp"
#include "cpu/runtime/instruction_set.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/status.hpp"
#include "cuda/runtime/tuning_file.hpp"

using namespace anyattn;

std::string& anyattn::last_error() {
  thread_local std::string text;
  return text;
}

std::string& anyattn::last_text() {
  thread_local std::string text;
  return text;
}

const char* anyattn_version() { return ANYATTN_VERSION; }

const char* anyattn_last_error() { return last_error().c_str(); }

anyattn_status anyattn_set_nvrtc_path(const char* path) {
  return guarded([&] { cuda::set_nvrtc_path(&required("path", path)); });
}

anyattn_status anyattn_cuda_status(const char** text) {
  return guarded([&] {
    last_text() = cuda::status();
    required("text", text) = last_text().c_str();
  });
}

anyattn_status anyattn_cuda_tuning_file(int32_t device_index, const char** path, int64_t* calls) {
  return guarded([&] {
    const cuda::TuningFile none{};
    const bool exists = device_index >= 0 && device_index < cuda::device_count();
    const cuda::TuningFile& file = exists ? cuda::tuning_file(device_index) : none;
    last_text() = to_utf8(file.path);
    required("path", path) = last_text().c_str();
    required("calls", calls) = std::ssize(file.calls);
  });
}

const char* anyattn_cpu_targets() {
  static const std::string names = cpu::instruction_set_names();
  return names.c_str();
}
