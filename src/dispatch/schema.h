#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "dispatch/value.h"

namespace fusee {

struct ArgumentType {
  enum class Kind : uint8_t { tensor, scalar, integer, real, flag, text, dtype };

  Kind kind = Kind::tensor;
  bool is_optional = false;
  bool is_list = false;
  bool has_optional_items = false;
  /// The `2` of `int[2]`: one number stands for this many.
  int list_length = 0;

  /// The type of a list's items.
  ArgumentType item() const { return {.kind = kind, .is_optional = has_optional_items}; }
  bool operator==(const ArgumentType&) const = default;
};

struct Argument {
  std::string name;
  ArgumentType type;
  std::optional<Value> default_value;
  bool is_keyword_only = false;
  bool is_written = false;
};

using Keywords = std::vector<std::pair<std::string, Value>>;

/// An operator's signature, in PyTorch's notation: `aten::t(Tensor(a) self) -> Tensor(a)`.
struct Schema {
  /// Whether the results are views of the first argument, or any argument is written.
  enum class Aliasing : uint8_t { none, view, write };

  std::string text;
  /// With its namespace and overload: `aten::add.Tensor`.
  std::string name;
  std::vector<Argument> arguments;
  std::vector<ArgumentType> results;
  Aliasing aliasing = Aliasing::none;
  /// The results are the written arguments themselves.
  bool returns_written = false;

  /// One value per argument, with defaults for those that were left out.
  Stack bind(Stack positional, Keywords keywords = {}) const;
  /// The number of written, keyword-only tensors that the arguments end in, as those of an `.out` variant do.
  size_t out_count() const;
  /// The tensors of the written arguments.
  Tensors written(const Stack& bound) const;
  /// Results as a call returns them: nothing, one tensor or a list.
  Value packed(Tensors tensors) const;
};

Schema parse_schema(std::string_view text);

}  // namespace fusee
