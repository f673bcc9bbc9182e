/* Stands in for NVRTC 12.8. Like the real one, it opens its builtins by name alone when it compiles. With BUILTINS
 * defined, this file is that second library. */
#include <stdio.h>
#include <string.h>

#if defined(_WIN32)
#include <windows.h>
#define EXPORT __declspec(dllexport)
#define OPEN_BUILTINS() LoadLibraryA("nvrtc-builtins64_128.dll")
#else
#include <dlfcn.h>
#define EXPORT
#define OPEN_BUILTINS() dlopen("libnvrtc-builtins.so.12.8", RTLD_LAZY)
#endif

#if defined(BUILTINS)

EXPORT int answer(void) { return 42; }

#else

static int compilations;
static char report[32];
static const char cubin[] = "cubin";

EXPORT int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 8, 0; }
EXPORT int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
EXPORT int nvrtcGetSupportedArchs(int* list) { return *list = 86, 0; }
EXPORT const char* nvrtcGetErrorString(int status) { return "no builtins"; }
EXPORT int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, const char* const* texts,
                              const char* const* names) {
  return 0;
}
EXPORT int nvrtcDestroyProgram(void** program) { return 0; }
EXPORT int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  snprintf(report, sizeof report, "compilation %d", ++compilations);
  return OPEN_BUILTINS() == NULL;
}
EXPORT int nvrtcGetProgramLogSize(void* program, size_t* size) { return *size = sizeof report, 0; }
EXPORT int nvrtcGetProgramLog(void* program, char* log) { return memcpy(log, report, sizeof report), 0; }
EXPORT int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = sizeof cubin, 0; }
EXPORT int nvrtcGetCUBIN(void* program, char* bytes) { return memcpy(bytes, cubin, sizeof cubin), 0; }

#endif
