// The C interface of a native kernel, for `fusee.Library.kernel` and for the runtime. It needs nothing else of Fusee's.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Row-major elements in the host's memory, valid until the kernel returns.
struct FuseeTensor {
  void* data;
  /// "f32", "i64", "bool" and so on.
  const char* dtype;
  int64_t rank;
  const int64_t* sizes;
};

/// Gets each of the schema's arguments, a number as a tensor of rank 0, and fills each result.
/// Returns null, or the text of an error, which must outlive the call. Several threads may run it at once.
typedef const char* FuseeKernel(const struct FuseeTensor* arguments, const struct FuseeTensor* results);

struct FuseeNamedKernel {
  /// The operator's, such as "my::f".
  const char* name;
  FuseeKernel* kernel;
};

/// What makes a shared library a plug-in: it defines this, to give its kernels and then an entry of nulls.
__attribute__((visibility("default"))) const struct FuseeNamedKernel* fusee_kernels(void);

#ifdef __cplusplus
}
#endif
