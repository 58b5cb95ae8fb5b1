#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <vector>

namespace fusee {

/// Names the folders of Python packages in which libraries are looked for, among NVIDIA's wheels. Call it before any
/// other thread can load a library.
void set_site_packages(std::vector<std::filesystem::path> folders);

/// A library that is loaded when first needed, and stays until the process ends.
class SharedLibrary {
 public:
  /// Takes the first of `names` that it finds: loaded already, in the wheels beside the running PyTorch, on
  /// LD_LIBRARY_PATH, in other wheels, or among the system's. If there is none, the error says `advice`.
  SharedLibrary(std::initializer_list<const char*> names, const char* advice);

  std::string directory() const;
  /// Null if it is missing.
  void* find(const char* symbol) const;

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(require_symbol(symbol));
  }

 private:
  void* require_symbol(const char* symbol) const;

  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace fusee
