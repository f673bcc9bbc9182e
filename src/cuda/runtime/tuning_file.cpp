#include "cuda/runtime/tuning_file.hpp"

#include <algorithm>
#include <cstdio>
#include <fstream>

#include "core/error.hpp"
#include "core/paths.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/driver.hpp"

namespace anyattn::cuda {
namespace {

/// Gives what is wrong with the file, if anything is.
const char* read_calls(const std::filesystem::path& path, std::vector<TunedCall>& calls) {
  constexpr uintmax_t kMostBytes = 1 << 24;
  std::error_code error;
  std::ifstream file;
  if (std::filesystem::file_size(path, error) <= kMostBytes) file.open(path, std::ios::binary);
  if (!file.is_open()) return "it cannot be read";
  std::stringstream text;
  text.imbue(std::locale::classic());
  text << file.rdbuf();

  std::string line;
  if (!std::getline(text, line) || text.eof() || line != checksum(text.str().substr(line.size() + 1)))
    return "it is damaged";
  if (!std::getline(text, line) || line != to_utf8(path.filename())) return "it is for another card or version";
  while (text.good() && !(text >> std::ws).eof()) {
    TunedCall& call = calls.emplace_back();
    text >> call.kind >> call.sizes[0] >> call.sizes[1] >> call.sizes[2] >> call.forward >> call.backward >>
        call.pays >> call.faster_torch;
    if (text.fail() || std::ranges::min(call.sizes) < 1) return "it is damaged";
  }
  return nullptr;
}

TuningFile read_file(int device_index) {
  const Card card = find_card(device_index, 0);
  TuningFile file{.architecture = card.architecture};
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) return file;
  std::string name = card_name(device_index);
  std::ranges::replace_if(
      name, [](char letter) { return !std::isalnum(letter, std::locale::classic()); }, '-');
  file.path =
      folder / concat(name, "-sm_", card.architecture, "x", card.multiprocessors, "-" ANYATTN_VERSION ".tuning");
  if (std::error_code ignored; !std::filesystem::exists(file.path, ignored)) return file;
  if (const char* fault = read_calls(file.path, file.calls)) {
    file.calls.clear();
    file.fault = concat(to_utf8(file.path), " is ignored, as ", fault, ". Run anyattn tune again, or delete it");
  }
  return file;
}

}  // namespace

const TuningFile& tuning_file(int device_index) {
  static const auto& files = *[] {  // they outlive every thread that may still launch at exit
    std::vector<TuningFile> all;
    for (int index = 0; index < device_count(); ++index) {
      const TuningFile file = read_file(index);
      if (!file.fault.empty() && std::ranges::count(all, file.fault, &TuningFile::fault) == 0)
        static_cast<void>(std::fprintf(stderr, "anyattn: %s\n", file.fault.c_str()));
      all.push_back(file);
    }
    return new std::vector(std::move(all));
  }();
  return files.at(device_index);
}

std::string describe_tuning_files() try {
  std::string text;
  for (int index = 0; index < device_count(); ++index) {
    const TuningFile& file = tuning_file(index);
    if (file.path.empty()) continue;
    text += concat("tuning of cuda:", index, ": ",
                   file.fault.empty() ? concat(to_utf8(file.path), " has ", file.calls.size(), " calls") : file.fault,
                   "\n");
  }
  return text;
} catch (const InvalidArgument&) {  // the driver's line names a bad ANYATTN_EMULATE_ARCH
  return {};
}

}  // namespace anyattn::cuda
