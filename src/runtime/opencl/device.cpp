#include "runtime/opencl/device.h"

#include "core/error.h"

#if __has_include(<CL/cl.h>)

#include <algorithm>
#include <map>

#include "core/log.h"
#include "runtime/opencl/bundle.h"
#include "runtime/opencl/engine.h"

namespace fusee::opencl {
namespace {

template <class Value>
Value property(cl_device_id device, cl_device_info name) {
  Value value{};
  check(api().clGetDeviceInfo(device, name, sizeof value, &value, nullptr), "describe a device");
  return value;
}

/// `query` takes the size of a buffer, the buffer, and the place for the size that is needed.
template <class Query>
std::string text_from(Query query) {
  size_t bytes = 0;
  check(query(0, nullptr, &bytes), "give a text's length");
  std::vector<char> text(bytes + 1);
  check(query(bytes, text.data(), nullptr), "give a text");
  return text.data();
}

std::string text_property(cl_device_id device, cl_device_info name) {
  return text_from(
      [&](size_t bytes, void* to, size_t* needed) { return api().clGetDeviceInfo(device, name, bytes, to, needed); });
}

std::vector<cl_device_id> all_devices() {
  // Finding none is an error to the loader and to a platform, but here only a count of 0.
  cl_uint count = 0;
  if (api().clGetPlatformIDs(0, nullptr, &count) != CL_SUCCESS || count == 0) return {};
  std::vector<cl_platform_id> platforms(count);
  check(api().clGetPlatformIDs(count, platforms.data(), nullptr), "list its platforms");
  std::vector<cl_device_id> devices;
  for (cl_platform_id platform : platforms) {
    if (api().clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS || count == 0) continue;
    devices.resize(devices.size() + count);
    check(api().clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, &devices[devices.size() - count], nullptr),
          "list its devices");
  }
  std::ranges::stable_partition(devices, [](cl_device_id device) {
    return (property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
  });
  return devices;
}

cl_device_id device_numbered(int index) {
  const std::vector<cl_device_id> devices = all_devices();
  require(!devices.empty(),
          "fusee: OpenCL has no device. Install the GPU's OpenCL driver, or PoCL (pocl-opencl-icd) for the CPU.");
  if (index >= 0 && index < std::ssize(devices)) return devices[index];
  std::string known;
  for (size_t i = 0; i < devices.size(); ++i)
    known += fmt::format("{}opencl:{} ({})", i > 0 ? ", " : "", i, text_property(devices[i], CL_DEVICE_NAME));
  fail("fusee: there is no device opencl:{}. This machine has {}.", index, known);
}

class OpenClDevice final : public Device {
 public:
  OpenClDevice(int index, bool copies) {
    cl_device_id device = device_numbered(index);
    const std::string extensions = text_property(device, CL_DEVICE_EXTENSIONS) + ' ';
    const auto has = [&](const std::string& extension) {
      return extensions.find(extension + ' ') != std::string::npos;
    };
    std::vector<size_t> widths(property<cl_uint>(device, CL_DEVICE_MAX_WORK_ITEM_DIMENSIONS));
    check(api().clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES, widths.size() * sizeof(size_t), widths.data(),
                                nullptr),
          "describe a device");
    properties = {
        .kind = DeviceKind::opencl,
        .index = index,
        .name = text_property(device, CL_DEVICE_NAME),
        .is_gpu = (property<cl_device_type>(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0,
        .shares_memory = !copies && property<cl_bool>(device, CL_DEVICE_HOST_UNIFIED_MEMORY) != CL_FALSE,
        .processors = static_cast<int>(property<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS)),
        .threads = static_cast<int>(std::min(widths.at(0), property<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE))),
        .shared_bytes = static_cast<int64_t>(property<cl_ulong>(device, CL_DEVICE_LOCAL_MEM_SIZE)),
        .has_f64 = has("cl_khr_fp64"),
        .has_64_bit_atomics = has("cl_khr_int64_base_atomics")};
    require(property<cl_bool>(device, CL_DEVICE_COMPILER_AVAILABLE) != CL_FALSE,
            "fusee: the OpenCL driver of {} has no compiler", properties.name);
    if ((property<cl_device_fp_config>(device, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0)
      build_options_ += " -cl-fp32-correctly-rounded-divide-sqrt";

    const cl_context_properties platform[] = {CL_CONTEXT_PLATFORM,
                                              property<cl_context_properties>(device, CL_DEVICE_PLATFORM), 0};
    context_ = {device, create("open the device", api().clCreateContext, platform, 1, &device, nullptr, nullptr),
                properties.shares_memory, property<cl_ulong>(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE),
                property<size_t>(device, CL_DEVICE_MAX_PARAMETER_SIZE) / sizeof(cl_long)};
    context_.queue = create("make a queue", api().clCreateCommandQueue, context_.handle, device, 0);
    context_.timing_queue =
        create("make a queue", api().clCreateCommandQueue, context_.handle, device, CL_QUEUE_PROFILING_ENABLE);
  }

  std::unique_ptr<Engine> load(const Program& program, const LoadOptions& options) override {
    require_own_process();
    Owned<cl_program> code = program.device_functions.empty() ? nullptr : build(program);
    for (const DeviceFunction& function : program.device_functions) require_fit(code.get(), function);
    return make_engine(context_, std::move(code), program, options);
  }

 private:
  /// All in one program, since much of a build's cost is fixed.
  Owned<cl_program> build(const Program& program) const {
    const std::vector<DeviceFunction>& functions = program.device_functions;
    Stopwatch watch;
    std::vector<const char*> sources;
    for (const DeviceFunction& function : functions) sources.push_back(function.source.c_str());
    std::map<int, std::string> rewritten;
    for (const Step& step : program.steps)
      if (const auto* launch = std::get_if<LaunchStep>(&step); launch != nullptr && context_.needs_bundle(*launch))
        rewritten[launch->function] = source_for_bundle(functions[launch->function]);
    for (const auto& [number, source] : rewritten) sources[number] = source.c_str();
    Owned<cl_program> code(create("take the kernels' source", api().clCreateProgramWithSource, context_.handle,
                                  static_cast<cl_uint>(sources.size()), sources.data(), nullptr));
    const cl_int status =
        api().clBuildProgram(code.get(), 1, &context_.device, build_options_.c_str(), nullptr, nullptr);
    if (status == CL_BUILD_PROGRAM_FAILURE)
      fail("fusee: the OpenCL compiler of {} refused a kernel:\n{}", properties.name,
           text_from([&](size_t bytes, void* to, size_t* needed) {
             return api().clGetProgramBuildInfo(code.get(), context_.device, CL_PROGRAM_BUILD_LOG, bytes, to, needed);
           }));
    check(status, "build the kernels");
    log_line(fmt::format("OpenCL built {} kernels: {:.1f} ms", functions.size(), watch.lap() * 1e3));
    return code;
  }

  void require_fit(cl_program code, const DeviceFunction& function) const {
    const Owned<cl_kernel> kernel(create("find a kernel", api().clCreateKernel, code, function.name.c_str()));
    size_t threads = 0;
    check(api().clGetKernelWorkGroupInfo(kernel.get(), context_.device, CL_KERNEL_WORK_GROUP_SIZE, sizeof threads,
                                         &threads, nullptr),
          "describe a kernel");
    require<Unsupported>(
        static_cast<size_t>(function.threads) <= threads && function.shared_bytes <= properties.shared_bytes,
        "the kernel {} needs {} threads and {} bytes of local memory, but {} gives it {} and {}", function.name,
        function.threads, function.shared_bytes, properties.name, threads, properties.shared_bytes);
  }

  Context context_;
  std::string build_options_ = "-w";
};

}  // namespace

std::unique_ptr<Device> open(int index, bool copies) {
  require_own_process();
  return std::make_unique<OpenClDevice>(index, copies);
}

}  // namespace fusee::opencl

#else

std::unique_ptr<fusee::Device> fusee::opencl::open(int, bool) {
  fail("fusee: this build has no OpenCL. Install its headers (Debian: ocl-icd-opencl-dev) and build again.");
}

#endif
