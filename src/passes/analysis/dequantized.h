#pragma once

#include <optional>

#include "graph/graph.h"

namespace fusee {

inline bool is_byte(DType dtype) { return dtype == DType::i8 || dtype == DType::u8; }

/// A value that is `(codes - offset - zero) * scale`, through views and padding with zeros, where the codes are bytes.
struct Dequantized {
  /// An operand on the way, which so many of the views follow.
  struct Term {
    Node* value = nullptr;
    size_t views = 0;
  };

  Node* codes = nullptr;
  /// The last one first.
  std::vector<const Node*> views;
  /// A zero point that is known, and is a code itself. Any other is `zero`.
  int offset = 0;
  std::optional<Term> zero;
  std::optional<Term> scale;
};

/// Empty if the value is of another form, or is rounded to less than f32 on the way.
std::optional<Dequantized> as_dequantized(Node* value);

}  // namespace fusee
