// Kernels by name and config: compiled on first use, cached on disk, and loaded once for each context.
#pragma once

#include <array>
#include <string>

#include "core/tensor.hpp"
#include "cuda/runtime/driver.hpp"

namespace anyattn::cuda {

/// A file under kernels/ and its entry point. Its address identifies it.
struct KernelFile {
  const char* path;
  const char* entry;
};

/// The architecture whose instructions a kernel uses, and the one that it is compiled for. Only emulation parts them.
struct Target {
  int planned, compiled;
};

/// A kernel file with the constants of its `struct Config`. Cheap enough to build on every call.
class Kernel {
 public:
  explicit Kernel(const KernelFile& file) : file_(&file) {}

  /// `config.visit(f)` must call f(name, field) for each field.
  template <class Config>
  Kernel(const KernelFile& file, Config config) : file_(&file) {
    config.visit([this](const char* name, auto value) { define(name, value); });
  }

  Kernel& define(const char* name, int value) { return add(name, Type::integer, value); }
  Kernel& define(const char* name, bool value) { return add(name, Type::boolean, int(value)); }
  Kernel& define(const char* name, DType value) { return add(name, Type::dtype, int(value)); }

  /// Compiles it, or finds it in the disk cache, and returns the compiler's report.
  std::string compile(const Target& target) const;

 private:
  friend class Launcher;
  static constexpr size_t kMaxFields = 40;
  enum class Type : char { integer, boolean, dtype };

  Kernel& add(const char* name, Type type, int value) {
    names_.at(count_) = name;
    types_.at(count_) = type;
    values_.at(count_++) = value;
    return *this;
  }
  std::string source(int architecture) const;

  const KernelFile* file_;
  size_t count_ = 0;
  std::array<const char*, kMaxFields> names_{};
  std::array<Type, kMaxFields> types_{};
  std::array<int, kMaxFields> values_{};
};

/// Enqueues the kernels of one call, in the context of the tensors' device.
class Launcher {
 public:
  Launcher(int device_index, void* stream);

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
