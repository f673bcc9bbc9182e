#include "cuda/runtime/status.hpp"

#include "core/error.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace anyattn::cuda {

std::string status() {
  const auto line = [](const char* name, std::string (*describe)()) {
    try {
      return concat(name, ": ", describe(), "\n");
    } catch (const std::runtime_error& error) {
      return concat(name, ": error: ", error.what(), "\n");
    }
  };
  return line("driver", describe_driver) + line("nvrtc", describe_nvrtc) + line("cache", describe_cache);
}

}  // namespace anyattn::cuda
