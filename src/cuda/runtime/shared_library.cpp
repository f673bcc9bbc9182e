#include "cuda/runtime/shared_library.hpp"

#if defined(_WIN32)
#include <windows.h>

#include "core/paths.hpp"
#include "core/process.hpp"
#else
#include <dlfcn.h>
#endif

namespace anyattn::cuda {

#if defined(_WIN32)

namespace {

/// A bare name is sought beside the program, in the folders added to the process (torch adds its own), in System32, and
/// then on PATH. Unlike LoadLibraryW, this never looks in the current folder.
HMODULE load(const std::filesystem::path& name) {
  if (name.has_parent_path()) {
    return LoadLibraryExW(std::filesystem::absolute(name).make_preferred().c_str(), nullptr,
                          LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  }
  if (HMODULE library = LoadLibraryExW(name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS)) return library;
  const DWORD error = GetLastError();
  std::wistringstream folders(to_path(environment("PATH")).wstring());
  for (std::wstring folder; std::getline(folders, folder, L';');) {
    std::error_code ignored;
    if (!folder.empty() && std::filesystem::exists(folder / name, ignored)) return load(folder / name);
  }
  SetLastError(error);
  return nullptr;
}

std::string describe(DWORD error) {
  if (error == ERROR_BAD_EXE_FORMAT) return "not a library for this processor";  // Windows' text has a placeholder
  wchar_t text[512] = {};
  FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK, nullptr,
                 error, 0, text, DWORD(std::size(text)), nullptr);
  return concat(to_utf8(text), "(error ", error, ")");
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& name) : name_(name) {
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // or a damaged file would open a dialog box
  handle_ = load(to_path(name));
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  if (handle_ == nullptr) error_ = name + ": " + describe(error);
}

void* SharedLibrary::find(const char* symbol) const {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), symbol));
}

#else

SharedLibrary::SharedLibrary(const std::string& name) : name_(name), handle_(dlopen(name.c_str(), RTLD_LAZY)) {
  if (handle_ == nullptr) error_ = dlerror();
}

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

#endif

}  // namespace anyattn::cuda
