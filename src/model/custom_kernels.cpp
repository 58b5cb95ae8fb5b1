#include "model/custom_kernels.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/error.h"
#include "core/join.h"
#include "format/description.h"

namespace fusee {
namespace {

std::string without_out(std::string name) {
  const bool has_overload = name.find('.') != std::string::npos;
  if (name.ends_with(".out") || (has_overload && name.ends_with("_out"))) name.resize(name.size() - 4);
  return name;
}

std::vector<FuseeTensor> in_c(const std::vector<TensorView>& views) {
  std::vector<FuseeTensor> tensors;
  tensors.reserve(most_custom_arguments);
  for (const TensorView& view : views)
    tensors.push_back({view.data, name_of(view.dtype).data(), std::ssize(view.sizes), view.sizes.data()});
  tensors.resize(std::max(views.size(), most_custom_arguments));
  return tensors;
}

}  // namespace

void CustomKernels::add(std::string name, FuseeKernel* kernel) {
  require<BadInput>(name.find("::") != std::string::npos, "fusee: the operator '{}' needs a namespace, as in 'my::f'.",
                    name);
  require<BadInput>(kernel != nullptr, "fusee: the kernel of {} is a null pointer.", name);
  kernels_[without_out(std::move(name))] = kernel;
}

void CustomKernels::add_plugin(const std::string& path) {
  // A bare name would be looked for among the system's libraries.
  void* library = dlopen((std::filesystem::path(".") / path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail<BadFile>("fusee: cannot load the plug-in {}: {}.", path, dlerror());
  auto* const list = reinterpret_cast<decltype(&fusee_kernels)>(dlsym(library, "fusee_kernels"));
  require<BadFile>(list != nullptr, "fusee: {} is not a plug-in: it does not export fusee_kernels, of fusee/kernel.h.",
                   path);
  for (const FuseeNamedKernel* entry = list(); entry != nullptr && entry->name != nullptr; ++entry)
    add(entry->name, entry->kernel);
}

std::vector<FuseeKernel*> CustomKernels::find_all(const std::vector<std::string>& names) const {
  std::vector<FuseeKernel*> found;
  std::vector<std::string> missing;
  for (const std::string& name : names) {
    const auto entry = kernels_.find(without_out(name));
    entry != kernels_.end() ? found.push_back(entry->second) : missing.push_back(name);
  }
  require<Unsupported>(missing.empty(),
                       "fusee: the model needs kernels for these custom operators: {}. Register them, or name a "
                       "plug-in that has them.",
                       join(missing));
  return found;
}

void run_custom_kernel(FuseeKernel* kernel, const std::string& name, const CallOut& call) {
  if (const char* error = kernel(in_c(call.operands).data(), in_c(call.results).data()))
    fail("fusee: {}: {}", name, error);
}

}  // namespace fusee
