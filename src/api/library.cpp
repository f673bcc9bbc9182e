// The entry points that belong to no operator.
#include "api/abi.hpp"
#include "cpu/runtime/instruction_set.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/status.hpp"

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

const char* anyattn_cpu_targets() {
  static const std::string names = cpu::instruction_set_names();
  return names.c_str();
}
