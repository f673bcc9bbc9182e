/* Stands in for a CUDA driver of version VERSION with one card of architecture CARD. It can only be planned for. */
#include <stdio.h>

int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Mock / %d", CARD), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  return *value = which == 75 ? CARD / 10 : which == 76 ? CARD % 10 : which == 16 ? 100 : 99 * 1024, 0;
}

#define UNUSED(name) \
  int name(void) { return 801; }
UNUSED(cuGetErrorString)
UNUSED(cuCtxGetCurrent)
UNUSED(cuCtxGetDevice)
UNUSED(cuCtxGetId)
UNUSED(cuCtxGetDevResource)
UNUSED(cuGreenCtxGetDevResource)
UNUSED(cuStreamGetGreenCtx)
UNUSED(cuDevicePrimaryCtxRetain)
UNUSED(cuCtxPushCurrent_v2)
UNUSED(cuCtxPopCurrent_v2)
UNUSED(cuModuleLoadData)
UNUSED(cuModuleGetFunction)
UNUSED(cuFuncSetAttribute)
UNUSED(cuLaunchKernelEx)
UNUSED(cuTensorMapEncodeTiled)
