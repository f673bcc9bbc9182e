// The exceptions that the C ABI turns into status codes.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace anyattn {

/// The call is wrong.
struct InvalidArgument : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The call is valid, but the back end asked for cannot run it.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class Error = InvalidArgument, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace anyattn
