/* Stands in for an NVRTC of version VERSION that knows the architectures in KNOWN. Its report is its first option. */
#include <stdio.h>
#include <string.h>

static const int known[] = {KNOWN};
static char report[32];

int nvrtcVersion(int* major, int* minor) { return *major = VERSION / 100, *minor = VERSION % 100, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = sizeof known / sizeof *known, 0; }
int nvrtcGetSupportedArchs(int* list) { return memcpy(list, known, sizeof known), 0; }
int nvrtcCreateProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }
int nvrtcGetErrorString(void) { return 0; }
int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  return snprintf(report, sizeof report, "%s ", options[0]), 0;
}
int nvrtcGetProgramLogSize(void* program, size_t* size) { return *size = strlen(report), 0; }
int nvrtcGetProgramLog(void* program, char* log) { return memcpy(log, report, strlen(report)), 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { return *size = 0, 0; }
int nvrtcGetCUBIN(void) { return 0; }
