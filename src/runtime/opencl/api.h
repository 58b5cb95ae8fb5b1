#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <memory>

// clang-format off
#define FUSEE_OPENCL_FUNCTIONS(X) \
  X(clGetPlatformIDs) X(clGetDeviceIDs) X(clGetDeviceInfo) X(clCreateContext) X(clCreateCommandQueue) \
  X(clCreateProgramWithSource) X(clBuildProgram) X(clGetProgramBuildInfo) X(clReleaseProgram) X(clCreateKernel) \
  X(clGetKernelWorkGroupInfo) X(clSetKernelArg) X(clReleaseKernel) X(clCreateBuffer) X(clReleaseMemObject) \
  X(clEnqueueReadBuffer) X(clEnqueueWriteBuffer) X(clEnqueueNDRangeKernel) X(clFinish) \
  X(clEnqueueCopyBuffer) X(clGetEventProfilingInfo) X(clReleaseEvent)
// clang-format on

namespace fusee::opencl {

struct Api {
#define FUSEE_MEMBER(name) decltype(&::name) name = nullptr;
  FUSEE_OPENCL_FUNCTIONS(FUSEE_MEMBER)
#undef FUSEE_MEMBER
};

/// Loads OpenCL's loader if this is its first use.
const Api& api();

/// Throws unless `status` means success. `action` completes "OpenCL could not".
void check(cl_int status, const char* action);

/// Throws in a forked child: the driver's threads are gone there, and a call would wait for them for ever.
void require_own_process();

struct Release {
  void operator()(cl_program program) const;
  void operator()(cl_kernel kernel) const;
  void operator()(cl_mem memory) const;
  void operator()(cl_event event) const;
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release>;

/// Calls one of the functions that give a new object and take the place for their status last.
template <class Function, class... Arguments>
auto create(const char* action, Function function, Arguments... arguments) {
  cl_int status = CL_SUCCESS;
  const auto handle = function(arguments..., &status);
  check(status, action);
  return handle;
}

}  // namespace fusee::opencl
