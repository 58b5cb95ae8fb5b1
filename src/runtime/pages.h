#pragma once

#include <cstddef>
#include <memory>

namespace fusee {

/// Zeroed memory straight from the system. Large blocks ask for huge pages, since kernels stride across them.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  /// Trades the right to write for the right to run.
  void make_executable();

 private:
  std::shared_ptr<void> mapping_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace fusee
