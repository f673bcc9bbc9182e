// The library's text is UTF-8. On Windows, a path's own conversions from and to char use a local code page instead.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace anyattn {

inline std::filesystem::path to_path(std::string_view utf8) { return std::u8string(utf8.begin(), utf8.end()); }

inline std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

}  // namespace anyattn
