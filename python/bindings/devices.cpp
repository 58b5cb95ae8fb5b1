#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backend/gpu/nvrtc.h"
#include "backend/gpu/targets.h"
#include "bindings.h"
#include "core/error.h"
#include "runtime/device.h"
#include "runtime/shared_library.h"

namespace nb = nanobind;

namespace fusee {
namespace {

Device& open_named_device(const std::string& kind, int index) {
  require(kind == "cuda" || kind == "opencl", "fusee: there is no kind of device '{}'", kind);
  const WithoutGil unlocked;
  return open_device(kind == "cuda" ? DeviceKind::cuda : DeviceKind::opencl, index);
}

void synchronize() {
  const nb::object cuda = nb::module_::import_("torch").attr("cuda");
  if (!nb::cast<bool>(cuda.attr("is_initialized")())) return;
  Device* device = find_open_device(DeviceKind::cuda, nb::cast<int>(cuda.attr("current_device")()));
  if (device == nullptr) {
    cuda.attr("synchronize")();
    return;
  }
  const WithoutGil unlocked;
  device->synchronize();
}

std::pair<std::string, std::string> inspect_cuda(const std::string& source, int architecture) {
  const WithoutGil unlocked;
  gpu::CudaCode code = gpu::inspect_cuda(source, architecture);
  return {std::move(code.ptx), std::move(code.log)};
}

/// The entries of `sys.path`, less that for the working directory and those that are no strings.
std::vector<std::filesystem::path> import_path() {
  std::vector<std::filesystem::path> folders;
  for (const nb::handle entry : nb::module_::import_("sys").attr("path"))
    if (nb::isinstance<nb::str>(entry) && nb::len(entry) > 0)
      folders.emplace_back(nb::bytes(nb::module_::import_("os").attr("fsencode")(entry)).c_str());
  return folders;
}

}  // namespace

void bind_devices(nb::module_& module) {
  set_site_packages(import_path());
  const nb::class_<gpu::DeviceTarget> target_class(module, "DeviceTarget");
  nb::class_<Device>(module, "Device")
      .def_prop_ro("name", [](const Device& device) { return device.properties.name; })
      .def_prop_ro("shares_memory", [](const Device& device) { return device.properties.shares_memory; })
      .def_prop_ro("target", [](const Device& device) { return gpu::target_of(device.properties); });
  nb::class_<DeviceFunction>(module, "DeviceFunction")
      .def_ro("name", &DeviceFunction::name)
      .def_ro("source", &DeviceFunction::source)
      .def_ro("threads", &DeviceFunction::threads)
      .def_ro("shared_bytes", &DeviceFunction::shared_bytes)
      .def_prop_ro("binary", [](const DeviceFunction& function) {
        return nb::bytes(function.binary.data(), function.binary.size());
      });

  module.def("open_device", open_named_device, nb::rv_policy::reference);
  module.def("cuda_target", gpu::cuda_target);
  module.def("inspect_cuda", inspect_cuda);
  module.def(
      "synchronize", synchronize,
      "Waits for the current CUDA device, and raises the error of a bad index or divisor that a kernel met there.");
}

}  // namespace fusee
