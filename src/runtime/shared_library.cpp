#include "runtime/shared_library.h"

#include <dlfcn.h>

#include <climits>
#include <cstdlib>
#include <sstream>

#include "core/error.h"

namespace fusee {
namespace {

std::string directory_of(void* handle) {
  char path[PATH_MAX] = "";
  return handle != nullptr && dlinfo(handle, RTLD_DI_ORIGIN, path) == 0 ? path : "";
}

std::vector<std::filesystem::path>& site_packages() {
  static std::vector<std::filesystem::path> folders;
  return folders;
}

/// Wheels come before the system's folders, since a PyTorch that is imported later needs its own versions.
std::vector<std::filesystem::path> folders_to_search() {
  std::vector<std::filesystem::path> folders;
  const auto add_wheels = [&](const std::filesystem::path& site) {
    // CUDA 13's wheels share a folder, and CUDA 12's have one each.
    for (const char* wheel : {"cu13", "cuda_nvrtc", "cublas"}) folders.push_back(site / "nvidia" / wheel / "lib");
  };
  if (const std::string torch = directory_of(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)); !torch.empty())
    add_wheels(torch + "/../..");
  if (site_packages().empty()) return folders;
  const char* chosen = secure_getenv("LD_LIBRARY_PATH");
  std::istringstream entries(chosen != nullptr ? chosen : "");
  for (std::string entry; std::getline(entries, entry, ':');)
    if (!entry.empty()) folders.emplace_back(entry);
  for (const std::filesystem::path& site : site_packages()) add_wheels(site);
  return folders;
}

}  // namespace

void set_site_packages(std::vector<std::filesystem::path> folders) { site_packages() = std::move(folders); }

SharedLibrary::SharedLibrary(std::initializer_list<const char*> names, const char* advice) {
  const auto try_in = [&](const std::string& prefix, int flags) {
    for (const char* name : names)
      if (handle_ == nullptr) handle_ = dlopen((prefix + (name_ = name)).c_str(), RTLD_LAZY | RTLD_LOCAL | flags);
  };
  try_in("", RTLD_NOLOAD);
  for (const std::filesystem::path& folder : folders_to_search()) try_in(folder / "", 0);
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
