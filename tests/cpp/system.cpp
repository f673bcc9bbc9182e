#include "system.hpp"

#include "core/process.hpp"

#if defined(_WIN32)
#include <windows.h>

#include "core/paths.hpp"
#else
#include <sys/mman.h>

#include <cstdlib>
#endif

namespace anyattn::test {
namespace {

void set_variable(const char* name, const std::string& value) {
#if defined(_WIN32)
  SetEnvironmentVariableW(to_path(name).c_str(), value.empty() ? nullptr : to_path(value).c_str());
#else
  value.empty() ? unsetenv(name) : setenv(name, value.c_str(), 1);
#endif
}

}  // namespace

Variable::Variable(const char* name, const std::string& value) : name_(name), before_(environment(name)) {
  set_variable(name, value);
}

Variable::~Variable() { set_variable(name_, before_); }

std::shared_ptr<void> sparse_rows(size_t rows, size_t row_bytes, size_t stride) {
  const size_t bytes = rows * stride;
#if defined(_WIN32)
  void* start = VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS);
  if (start == nullptr) return nullptr;
  std::shared_ptr<void> memory(start, [](void* owned) { VirtualFree(owned, 0, MEM_RELEASE); });
  const auto commit = [&](char* row) { return VirtualAlloc(row, row_bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr; };
#else
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  std::shared_ptr<void> memory(start, [bytes](void* owned) { munmap(owned, bytes); });
  const auto commit = [&](char* row) { return mprotect(row, row_bytes, PROT_READ | PROT_WRITE) == 0; };
#endif
  for (size_t row = 0; row < rows; ++row) {
    if (!commit(static_cast<char*>(start) + row * stride)) return nullptr;
  }
  return memory;
}

}  // namespace anyattn::test
