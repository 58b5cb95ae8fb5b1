#include "runtime/shared_library.h"

#include <dlfcn.h>

#include <climits>

#include "core/error.h"

namespace fusee {
namespace {

std::string directory_of(void* handle) {
  char path[PATH_MAX] = "";
  return handle != nullptr && dlinfo(handle, RTLD_DI_ORIGIN, path) == 0 ? path : "";
}

}  // namespace

SharedLibrary::SharedLibrary(std::initializer_list<const char*> names, const char* advice) {
  const auto try_in = [&](const std::string& prefix, int flags) {
    for (const char* name : names)
      if (handle_ == nullptr) handle_ = dlopen((prefix + (name_ = name)).c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
  };
  try_in("", RTLD_NOLOAD);
  // CUDA 13's wheels share a folder, and CUDA 12's have one each.
  if (const std::string torch = directory_of(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)); !torch.empty())
    for (const char* wheel : {"cu13", "cuda_nvrtc", "cublas"})
      try_in(fmt::format("{}/../../nvidia/{}/lib/", torch, wheel), 0);
  try_in("", 0);
  if (handle_ == nullptr) fail("fusee: {} ({})", advice, dlerror());
}

std::string SharedLibrary::directory() const { return directory_of(handle_); }

void* SharedLibrary::find(const char* symbol) const { return dlsym(handle_, symbol); }

void* SharedLibrary::require_symbol(const char* symbol) const {
  void* address = find(symbol);
  require(address != nullptr, "fusee: {} is too old: it has no {}", name_, symbol);
  return address;
}

}  // namespace fusee
