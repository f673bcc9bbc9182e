// The files under kernels/, which the build embeds in the library.
#pragma once

#include <span>

namespace anyattn::cuda {

struct Source {
  const char* name;  // as #include spells it
  const char* text;
};

std::span<const Source> kernel_sources();
const char* kernel_sources_digest();

}  // namespace anyattn::cuda
