#include "cuda/runtime/cache.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <random>
#include <tuple>
#include <vector>

#include "core/error.hpp"
#include "core/paths.hpp"
#include "core/process.hpp"

namespace anyattn::cuda {
namespace {

namespace fs = std::filesystem;

// A file is: the checksum of the rest, the key, a zero byte, the report, a zero byte, the cubin.
constexpr int kChecksumDigits = 16;

fs::path path_of(const std::string& key) {
  const fs::path root = cache_folder();
  return root.empty() ? root : root / (checksum(key) + ".kernel");
}

/// Whether this is the name of an entry, or of the temporary file of a writer that may have died.
bool is_ours(const std::string& name) {
  constexpr std::string_view kSuffix = ".kernel";
  const size_t end = kChecksumDigits + kSuffix.size();
  return name.find_first_not_of("0123456789abcdef") == kChecksumDigits &&
         name.substr(kChecksumDigits, kSuffix.size()) == kSuffix &&
         name.find_first_not_of(".0123456789", end) == std::string::npos;
}

/// Removes the entries used longest ago, as far as they pass the limit. To a reader, losing one is a miss.
void prune(const fs::path& root) {
  constexpr uintmax_t kLimit = uintmax_t{256} << 20;
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code error;
  for (fs::directory_iterator at(root, error); !error && at != fs::directory_iterator(); at.increment(error)) {
    std::error_code gone;
    if (!is_ours(to_utf8(at->path().filename())) || !fs::is_regular_file(at->symlink_status(gone))) continue;
    if (const uintmax_t size = at->file_size(gone); !gone)
      entries.emplace_back(at->last_write_time(gone), size, at->path());
  }
  std::sort(entries.rbegin(), entries.rend());
  uintmax_t total = 0;
  for (const auto& [time, size, path] : entries) {
    total += size;
    if (total > kLimit) fs::remove(path, error);
  }
}

}  // namespace

fs::path cache_folder() {
  if (const auto chosen = environment("ANYATTN_CACHE_DIR"); !chosen.empty()) return to_path(chosen);
#if defined(_WIN32)
  if (const auto local = environment("LOCALAPPDATA"); !local.empty()) return to_path(local) / "anyattn";
#else
  if (const auto cache = environment("XDG_CACHE_HOME"); !cache.empty()) return fs::path(cache) / "anyattn";
  if (const auto home = environment("HOME"); !home.empty()) return fs::path(home) / ".cache" / "anyattn";
#endif
  return {};
}

std::string checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ uint8_t(byte)) * 0x100000001b3;
  return concat(std::hex, std::setfill('0'), std::setw(kChecksumDigits), hash);
}

/// Several processes, on several machines too, may write one file at once; each renames a whole one into place.
/// Windows refuses that while another has the file open, and the entry that is there stays.
bool write_whole(const fs::path& path, std::string_view bytes) {
  if (path.empty()) return false;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  fs::path temporary = path;
  temporary += concat(".", process_id(), ".", std::random_device()());
  std::ofstream file(temporary, std::ios::binary);
  file << bytes;
  file.close();
  if (file) fs::rename(temporary, path, error);
  if (file && !error) return true;
  fs::remove(temporary, error);
  return false;
}

std::optional<Compiled> read_cached(const std::string& key) {
  std::ostringstream contents;
  contents << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  if (bytes.size() < kChecksumDigits) return std::nullopt;

  std::string_view body = std::string_view(bytes).substr(kChecksumDigits);
  if (!bytes.starts_with(checksum(body)) || !body.starts_with(key + '\0')) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);  // for `prune`
  body.remove_prefix(key.size() + 1);
  const size_t report_end = body.find('\0');
  return Compiled{std::string(body.substr(report_end + 1)), std::string(body.substr(0, report_end))};
}

void write_cached(const std::string& key, const Compiled& kernel) {
  const std::string body = key + '\0' + kernel.report + '\0' + kernel.cubin;
  if (write_whole(path_of(key), checksum(body) + body)) prune(cache_folder());
}

std::string describe_cache() {
  const fs::path probe = path_of(concat("probe ", std::random_device()()));
  if (!write_whole(probe, "")) {
    fail<std::runtime_error>("cannot write to \"", to_utf8(cache_folder()),
                             "\", so every process compiles its kernels again. ",
                             "Set ANYATTN_CACHE_DIR to a folder that you can write to");
  }
  std::error_code ignored;
  fs::remove(probe, ignored);
  return to_utf8(cache_folder());
}

}  // namespace anyattn::cuda
