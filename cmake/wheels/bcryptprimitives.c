/* Wine 8 lacks this library of Windows, which packages written in Rust, such as safetensors, take random bytes from. */
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void* bytes, ULONG count); /* RtlGenRandom */

BOOL WINAPI ProcessPrng(BYTE* bytes, SIZE_T count) { return SystemFunction036(bytes, (ULONG)count); }
