// NVRTC, loaded on first use.
#pragma once

#include <optional>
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

/// Why NVRTC cannot make code that a card of this architecture runs under a driver of this CUDA version (12080 for
/// 12.8).
std::optional<std::string> nvrtc_objection(int architecture, int driver_version);

/// The newest architecture that NVRTC knows and whose code that card runs. Throws if there is none.
int compiled_architecture(int architecture);

/// Whether NVRTC is older than this version (1204 for 12.4). False if it cannot be loaded, and without `search` also if
/// no path names it.
bool nvrtc_is_older(int version, bool search);

/// Its version and file.
std::string describe_nvrtc();

/// The compiler's version and options: with the sources, all that decides the result of `compile`.
std::string compiler_identity(const CompileOptions& options);

/// `source` may include any of the embedded kernel sources.
Compiled compile(const std::string& source, const CompileOptions& options);

}  // namespace anyattn::cuda
