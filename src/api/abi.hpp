// What all entry points share: they read size-tagged structs, and turn exceptions into status codes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>

#include "anyattn/anyattn.h"
#include "core/error.hpp"

namespace anyattn {

/// This thread's. MinGW cannot link an inline thread_local that has a destructor.
std::string& last_error();
std::string& last_text();

template <class Body>
anyattn_status guarded(const Body& body) noexcept {
  try {
    body();
    return ANYATTN_OK;
  } catch (const InvalidArgument& error) {
    last_error() = error.what();
    return ANYATTN_INVALID_ARGUMENT;
  } catch (const Unsupported& error) {
    last_error() = error.what();
    return ANYATTN_UNSUPPORTED;
  } catch (const std::exception& error) {
    last_error() = error.what();
    return ANYATTN_RUNTIME_ERROR;
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) fail(name, " is null");
  return *pointer;
}

/// A struct's size when it was first released. Specialise it when the struct first grows.
template <class T>
constexpr size_t kFirstSize = sizeof(T);
template <>
inline constexpr size_t kFirstSize<anyattn_context> = offsetof(anyattn_context, allocate);

template <class T>
size_t checked_size(const char* name, const T* pointer) {
  const size_t size = required(name, pointer).size;
  if (size < kFirstSize<T>) fail(name, ".size is ", size, "; set it to the struct's size, ", sizeof(T));
  return size;
}

/// Copies a caller's struct. Fields that an older one lacks are zero; those of a newer one that are unknown must be.
template <class T>
T read_struct(const char* name, const T* pointer) {
  const size_t size = checked_size(name, pointer);
  const size_t known = std::min(size, sizeof(T));
  const auto* bytes = reinterpret_cast<const char*>(pointer);
  if (std::any_of(bytes + known, bytes + size, [](char byte) { return byte != 0; })) {
    fail<Unsupported>(name, " sets fields that anyattn " ANYATTN_VERSION " does not know; upgrade the library");
  }
  T value{};
  std::memcpy(&value, bytes, known);
  return value;
}

}  // namespace anyattn
