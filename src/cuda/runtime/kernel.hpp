// Kernels by name and config: compiled on first use, cached on disk, and loaded once for each context.
#pragma once

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "cuda/runtime/config.hpp"
#include "cuda/runtime/driver.hpp"

namespace anyattn::cuda {

/// A file under kernels/ and its entry point. Its address identifies it.
struct KernelFile {
  const char* path;
  const char* entry;
};

/// The architecture whose instructions a kernel uses, and that of the card that runs it. Only emulation parts them.
struct Target {
  int planned, card;
};

/// A kernel file with the constants of its `struct Config`. Cheap enough to build on every call.
class Kernel {
 public:
  /// Each part is a struct made by ANYATTN_CONFIG.
  template <class... Parts>
  explicit Kernel(const KernelFile& file, const Parts&... parts) : file_(&file) {
    add(parts...);
  }

  template <class... Parts>
  void add(Parts... parts) {
    ((fields_.at(part_count_++) = Parts::kFields,
      parts.visit([this](const char* /*name*/, auto value) { values_.at(value_count_++) = int(value); })),
     ...);
  }

  /// These become the macro ANYATTN_TABLE(X), which has X(...) for each row. A file always has the same `columns`.
  void set_table(std::vector<int> numbers, size_t columns) {
    table_ = std::move(numbers);
    columns_ = columns;
  }

  /// The text that is compiled: the Config, and an include of the file.
  std::string source(int architecture) const;

  /// Compiles it, or finds it in the disk cache, and returns the compiler's report.
  std::string compile(const Target& target) const;

 private:
  friend class Launcher;

  const KernelFile* file_;
  std::array<const ConfigField*, 10> fields_{};  // of each part; the address stands for the names
  std::array<int, 48> values_{};
  std::vector<int> table_;
  size_t columns_ = 1, part_count_ = 0, value_count_ = 0;
};

/// Enqueues the kernels of one call, in the context of the tensors' device.
class Launcher {
 public:
  /// `architecture` is the one planned for.
  Launcher(int device_index, int architecture, void* stream);

  /// The kernel's one argument is `params`, or its base class.
  template <class Params>
  void launch(const Kernel& kernel, const Geometry& geometry, const Params& params) {
    launch_function(function(kernel, geometry), geometry, &params, stream_, overlap_);
    overlap_ = target_.planned >= 90;
  }

 private:
  void* function(const Kernel& kernel, const Geometry& geometry) const;

  ContextScope context_;
  Target target_;
  void* stream_;
  bool overlap_ = false;  // with the kernel before; never with the caller's
};

}  // namespace anyattn::cuda
