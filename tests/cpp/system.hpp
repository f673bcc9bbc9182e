// What the tests need from the operating system.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

namespace anyattn::test {

/// Sets an environment variable while it lives. The library takes an empty value as unset.
class Variable {
 public:
  Variable(const char* name, const std::string& value);
  ~Variable();
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  const char* name_;
  std::string before_;
};

/// Rows of `row_bytes` that lie `stride` bytes apart, with no memory behind the gaps. Null if the system refuses.
std::shared_ptr<void> sparse_rows(size_t rows, size_t row_bytes, size_t stride);

}  // namespace anyattn::test
