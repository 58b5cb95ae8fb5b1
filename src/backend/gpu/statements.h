#pragma once

#include <fmt/core.h>

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/gpu/dialects.h"
#include "core/dtype.h"

namespace fusee::gpu {

/// A name or a literal for each lane of a value.
using Lanes = std::vector<std::string>;

std::string_view type_name(DType dtype);

/// The body of a C function, in which each expression is worked out once per scope.
class Statements {
 public:
  template <class... Args>
  void line(fmt::format_string<Args...> text, Args&&... args) {
    add_line(fmt::format(text, std::forward<Args>(args)...));
  }
  void open(const std::string& heading);
  void close();

  /// A new variable, left without a value if `initial` is empty.
  std::string declare(std::string_view type, const std::string& initial = {});
  /// A name for an expression that has no effects, and depends on nothing that changes.
  std::string pure(std::string_view type, const std::string& expression);
  /// A call of one of the dialect's functions.
  std::string call(const std::string& name, const Lanes& arguments);

  /// Bits of a value's width as that value, and back.
  std::string from_bits(DType dtype, const std::string& bits);
  std::string to_bits(DType dtype, const std::string& value);

  /// A name for an f32 that is rounded to half precision.
  std::string rounded(DType dtype, const std::string& value);
  /// Two 16-bit values as one word. If both were rounded, one instruction does it all.
  std::string pair(DType dtype, const std::string& low, const std::string& high);

  const std::string& text() const { return text_; }
  /// The source of the functions that were called.
  std::string definitions(Dialect dialect) const;

 private:
  void add_line(const std::string& text);

  std::string text_;
  int names_ = 0;
  std::vector<std::unordered_map<std::string, std::string>> scopes_{1};
  std::unordered_map<std::string, std::string> unrounded_;
  std::set<std::string, std::less<>> called_;
};

}  // namespace fusee::gpu
