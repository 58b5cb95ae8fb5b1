#if __has_include(<CL/cl.h>)

#include "runtime/opencl/api.h"

#include <unistd.h>

#include "core/error.h"
#include "runtime/shared_library.h"

namespace fusee::opencl {
namespace {

pid_t loading_process = 0;

bool is_forked() { return loading_process != 0 && loading_process != getpid(); }

Api load() {
  const SharedLibrary library({"libOpenCL.so.1", "libOpenCL.so"},
                              "OpenCL is not installed. It needs a loader, such as Debian's ocl-icd-libopencl1, and "
                              "the device's driver");
  Api functions;
#define FUSEE_BIND(name) library.bind(functions.name, #name);
  FUSEE_OPENCL_FUNCTIONS(FUSEE_BIND)
#undef FUSEE_BIND
  loading_process = getpid();
  return functions;
}

}  // namespace

const Api& api() {
  static const Api functions = load();
  return functions;
}

void check(cl_int status, const char* action) {
  if (status == CL_SUCCESS) return;
  const bool is_full =
      status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES || status == CL_OUT_OF_HOST_MEMORY;
  fail("fusee: OpenCL could not {}{} (error {})", action, is_full ? ": it is out of memory or other resources" : "",
       status);
}

void require_own_process() {
  require(!is_forked(),
          "fusee: OpenCL cannot be used in a forked process once its parent has used it. "
          "Start the process with the method 'spawn'.");
}

void Release::operator()(cl_program program) const {
  if (!is_forked()) api().clReleaseProgram(program);
}

void Release::operator()(cl_kernel kernel) const {
  if (!is_forked()) api().clReleaseKernel(kernel);
}

void Release::operator()(cl_event event) const { api().clReleaseEvent(event); }

void Release::operator()(cl_mem memory) const {
  if (!is_forked()) api().clReleaseMemObject(memory);
}

}  // namespace fusee::opencl

#endif
