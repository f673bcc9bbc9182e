// A library loaded at run time. It is never unloaded.
#pragma once

#include <stdexcept>
#include <string>

#include "core/error.hpp"

namespace anyattn::cuda {

class SharedLibrary {
 public:
  /// `name` is a path, or a file name to look for on the system's library path. It is UTF-8.
  explicit SharedLibrary(const std::string& name);

  bool loaded() const { return handle_ != nullptr; }
  /// Why it is not loaded.
  const std::string& error() const { return error_; }

  /// Sets a function pointer; throws with `remedy` if the library has no such function.
  template <class Function>
  void bind(Function*& function, const char* symbol, const char* remedy) const {
    function = reinterpret_cast<Function*>(find(symbol));
    if (function == nullptr) fail<std::runtime_error>(name_, " has no function ", symbol, ". ", remedy);
  }

 private:
  void* find(const char* symbol) const;

  std::string name_, error_;
  void* handle_;
};

}  // namespace anyattn::cuda
