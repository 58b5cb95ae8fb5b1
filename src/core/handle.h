#pragma once

#include <functional>
#include <utility>

namespace fusee {

/// Keeps a registration in force until it is dropped or removed.
class [[nodiscard]] Handle {
 public:
  Handle() = default;
  explicit Handle(std::function<void()> undo) : undo_(std::move(undo)) {}
  Handle(Handle&& other) noexcept : undo_(std::exchange(other.undo_, nullptr)) {}
  Handle& operator=(Handle other) noexcept {
    undo_.swap(other.undo_);
    return *this;
  }
  ~Handle() { remove(); }

  void remove() {
    if (const auto undo = std::exchange(undo_, nullptr)) undo();
  }

 private:
  std::function<void()> undo_;
};

}  // namespace fusee
