#pragma once

#include "ops/numbers/numbers.h"

namespace fusee {

/// What the names in an expression stand for.
struct Names {
  /// For `Symbol('s0', integer=True)`.
  FunctionRef<Number(const std::string& symbol)> symbol;
  /// For `L['batch'].images[0].size()[1]`, the keys "batch", "images" and "0", and the dimension. Without one, the
  /// argument is itself a number.
  FunctionRef<Number(const std::vector<std::string>& keys, std::optional<int64_t> dim)> argument;
};

/// Arithmetic in Python's syntax, which covers both the sizes and the guards of an exported program.
Number evaluate_expression(std::string_view text, const Names& names);

}  // namespace fusee
