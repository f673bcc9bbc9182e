#include "cuda/shared_library.hpp"

#if defined(_WIN32)
#include <windows.h>

#include <filesystem>
#include <system_error>
#else
#include <dlfcn.h>
#endif

namespace anyattn::cuda {

#if defined(_WIN32)

SharedLibrary::SharedLibrary(const std::string& name)
    : name_(name), handle_(LoadLibraryW(std::filesystem::path(std::u8string(name.begin(), name.end())).c_str())) {
  if (handle_ == nullptr) error_ = name + ": " + std::system_category().message(int(GetLastError()));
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
