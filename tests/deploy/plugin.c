// Kernels for `shipped::shift(Tensor x, float by=0.5, *, int times=1)`, whose defaults an archive may leave out.

#include <fusee/kernel.h>
#include <stddef.h>

static const char* shift(const struct FuseeTensor* arguments, const struct FuseeTensor* results) {
  const double by = arguments[1].dtype != NULL ? *(const double*)arguments[1].data : 0.5;
  const int64_t times = arguments[2].dtype != NULL ? *(const int64_t*)arguments[2].data : 1;
  int64_t count = 1;
  for (int64_t dim = 0; dim < arguments[0].rank; ++dim) count *= arguments[0].sizes[dim];
  for (int64_t i = 0; i < count; ++i)
    ((float*)results[0].data)[i] = ((const float*)arguments[0].data)[i] + (float)(by * (double)times);
  return NULL;
}

const struct FuseeNamedKernel* fusee_kernels(void) {
  static const struct FuseeNamedKernel kernels[] = {{"shipped::shift", shift}, {NULL, NULL}};
  return kernels;
}
