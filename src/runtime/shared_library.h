#pragma once

#include <initializer_list>
#include <string>

namespace fusee {

/// A library that is loaded when first needed, and stays until the process ends.
class SharedLibrary {
 public:
  /// Takes one of `names` that the process has loaded, else one from the NVIDIA wheels beside the running PyTorch, else
  /// the system's. If there is none, the error says `advice`.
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
