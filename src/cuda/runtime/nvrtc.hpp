// NVRTC, loaded on first use.
#pragma once

#include <string>

namespace anyattn::cuda {

struct Compiled {
  std::string cubin;
  std::string report;  // registers, spills and warnings
};

struct CompileOptions {
  int architecture;
  bool line_info;
};

/// Has no effect once NVRTC is loaded.
void set_nvrtc_path(const std::string& path);

/// Its version and file.
std::string describe_nvrtc();

/// The compiler's version and options: with the sources, all that decides the result of `compile`.
std::string compiler_identity(const CompileOptions& options);

/// `source` may include any of the embedded kernel sources.
Compiled compile(const std::string& source, const CompileOptions& options);

}  // namespace anyattn::cuda
