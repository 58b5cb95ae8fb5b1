#pragma once

// The part of nvrtc.h that Fusee uses, so that building needs no toolkit. A test holds it against the real header.

#include <cstddef>
#include <string>

namespace fusee::gpu {

using NvrtcProgram = struct OpaqueNvrtcProgram*;

// Our name, the library's symbol, the result, and the parameters.
#define FUSEE_NVRTC_FUNCTIONS(X)                                                                       \
  X(version, nvrtcVersion, int, int*, int*)                                                            \
  X(error_text, nvrtcGetErrorString, const char*, int)                                                 \
  X(create, nvrtcCreateProgram, int, NvrtcProgram*, const char*, const char*, int, const char* const*, \
    const char* const*)                                                                                \
  X(destroy, nvrtcDestroyProgram, int, NvrtcProgram*)                                                  \
  X(compile, nvrtcCompileProgram, int, NvrtcProgram, int, const char* const*)                          \
  X(log_size, nvrtcGetProgramLogSize, int, NvrtcProgram, size_t*)                                      \
  X(log, nvrtcGetProgramLog, int, NvrtcProgram, char*)                                                 \
  X(ptx_size, nvrtcGetPTXSize, int, NvrtcProgram, size_t*)                                             \
  X(ptx, nvrtcGetPTX, int, NvrtcProgram, char*)                                                        \
  X(binary_size, nvrtcGetCUBINSize, int, NvrtcProgram, size_t*)                                        \
  X(binary, nvrtcGetCUBIN, int, NvrtcProgram, char*)

struct Nvrtc {
#define FUSEE_MEMBER(name, symbol, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
  FUSEE_NVRTC_FUNCTIONS(FUSEE_MEMBER)
#undef FUSEE_MEMBER
  int major = 0;
  int minor = 0;
  std::string directory;
};

}  // namespace fusee::gpu
