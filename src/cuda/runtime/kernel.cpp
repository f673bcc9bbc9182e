#include "cuda/runtime/kernel.hpp"

#include <mutex>
#include <tuple>
#include <unordered_map>

#include "core/error.hpp"
#include "core/paths.hpp"
#include "core/process.hpp"
#include "cuda/runtime/cache.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/runtime/sources.hpp"

namespace anyattn::cuda {
namespace {

/// Writes a kernel and all that it may include, under the names that its line information has.
void dump(const std::filesystem::path& folder, const std::string& name, const std::string& source,
          const Compiled& kernel) {
  const auto write = [&](const std::string& file, std::string_view bytes) {
    if (!write_whole(folder / file, bytes))
      fail<std::runtime_error>("cannot write to ANYATTN_DEBUG_DIR, \"", to_utf8(folder), "\"");
  };
  for (const Source& file : kernel_sources()) write(file.name, file.text);
  write(name + ".cu", source);
  write(name + ".log", kernel.report);
  write(name + ".cubin", kernel.cubin);
}

Compiled obtain(const Kernel& kernel, const char* entry, const Target& target) {
  const std::string source = kernel.source(target.planned);
  const std::string_view debug_folder = environment("ANYATTN_DEBUG_DIR");
  const CompileOptions options{compiled_architecture(target.card), !debug_folder.empty()};
  const std::string key = concat(compiler_identity(options), "\n", kernel_sources_digest(), "\n", source);
  std::optional<Compiled> compiled = read_cached(key);
  if (!compiled) write_cached(key, compiled.emplace(compile(source, options)));
  if (options.line_info) dump(to_path(debug_folder), concat(entry, "-", checksum(key)), source, *compiled);
  return *std::move(compiled);
}

std::string declaration(const ConfigField& field, int value) {
  switch (field.type) {
    case ConfigField::Type::boolean: return concat("bool ", field.name, " = ", std::boolalpha, value != 0);
    case ConfigField::Type::dtype:
      return concat("DType ", field.name,
                    " = DType::", DType(value) == DType::boolean ? "boolean" : concat(DType(value)));
    default: return concat("int ", field.name, " = ", value);
  }
}

}  // namespace

std::string Kernel::source(int architecture) const {
  std::string text = concat("#define ANYATTN_ARCHITECTURE ", architecture,
                            "\n#include \"ptx/base.cuh\"\nnamespace anyattn::kernels {\nstruct Config {\n");
  const int* value = values_.data();
  for (size_t part = 0; part < part_count_; ++part) {
    for (const ConfigField* field = fields_[part]; field->name != nullptr; ++field, ++value)
      text += concat("  static constexpr ", declaration(*field, *value), ";\n");
  }
  text += "};\n}\n";
  if (!table_.empty()) text += "#define ANYATTN_TABLE(X)";
  for (size_t i = 0; i < table_.size(); ++i)
    text += concat(i % columns_ == 0 ? " X(" : ",", table_[i], (i + 1) % columns_ == 0 ? ")" : "");
  return concat(text, table_.empty() ? "" : "\n", "#include \"", file_->path, "\"\n");
}

std::string Kernel::compile(const Target& target) const { return obtain(*this, file_->entry, target).report; }

Launcher::Launcher(int device_index, int architecture, void* stream)
    : context_(device_index), target_{architecture, real_architecture(device_index)}, stream_(stream) {}

void* Launcher::function(const Kernel& kernel, const Geometry& geometry) const {
  using Key = std::tuple<uint64_t, int, const KernelFile*, decltype(kernel.fields_), decltype(kernel.values_),
                         decltype(kernel.table_)>;
  struct Hash {
    size_t operator()(const Key& key) const {
      const auto& values = std::get<4>(key);
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(values.data()), sizeof(values)});
    }
  };
  struct Loaded {
    std::mutex mutex;
    std::unordered_map<Key, void*, Hash> functions;
  };
  static Loaded& loaded = *new Loaded;  // outlives every thread that may still launch at exit

  const Key key{context_.id(), target_.planned, kernel.file_, kernel.fields_, kernel.values_, kernel.table_};
  std::unique_lock lock(loaded.mutex);
  if (const auto found = loaded.functions.find(key); found != loaded.functions.end()) return found->second;

  // Other threads keep launching, and compiling, while this one compiles.
  lock.unlock();
  const Compiled compiled = obtain(kernel, kernel.file_->entry, target_);
  lock.lock();
  if (!loaded.functions.contains(key)) {
    loaded.functions.emplace(key, load_function(compiled.cubin, kernel.file_->entry, geometry.most_shared_bytes));
  }
  return loaded.functions.at(key);
}

}  // namespace anyattn::cuda
