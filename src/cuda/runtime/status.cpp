#include "cuda/runtime/status.hpp"

#include "core/error.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/tuning_file.hpp"

namespace anyattn::cuda {

namespace {

/// Throws if there are cards, and it can serve none of them.
std::string describe_compiler() {
  std::optional<std::string> objection;
  for (int index = 0; index < device_count(); ++index) {
    objection = compiler_objection(index);
    if (!objection) break;
  }
  if (objection) fail<std::runtime_error>(*objection);
  return describe_nvrtc();
}

}  // namespace

std::string status() {
  const auto line = [](const char* name, std::string (*describe)()) {
    try {
      return concat(name, ": ", describe(), "\n");
    } catch (const std::runtime_error& error) {
      return concat(name, ": error: ", error.what(), "\n");
    }
  };
  return line("driver", describe_driver) + line("nvrtc", describe_compiler) + line("cache", describe_cache) +
         describe_tuning_files();
}

}  // namespace anyattn::cuda
