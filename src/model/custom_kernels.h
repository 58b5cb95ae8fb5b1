#pragma once

#include <map>
#include <string>

#include "fusee/kernel.h"
#include "runtime/call.h"

namespace fusee {

/// Users' kernels, by their operators' names. `ns::f` and `ns::f.out` are the same.
class CustomKernels {
 public:
  void add(std::string name, FuseeKernel* kernel);
  /// Adds those of a shared library, which stays loaded.
  void add_plugin(const std::string& path);
  /// In the order of `names`. Throws Unsupported, listing all that are missing.
  std::vector<FuseeKernel*> find_all(const std::vector<std::string>& names) const;

 private:
  std::map<std::string, FuseeKernel*> kernels_;
};

/// Raises the error that the kernel returns.
void run_custom_kernel(FuseeKernel* kernel, const std::string& name, const CallOut& call);

}  // namespace fusee
