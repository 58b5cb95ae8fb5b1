#pragma once

#include "kernel/fusion/probe.h"

namespace fusee::kernel {

/// A row is the set of elements that one reduction, scan, sort, norm or softmax combines.
struct RowSpace {
  RowSpace(const Group& group, const Target& target);

  /// The element at a position within a row, both counted through their nests.
  Index index_at(const Sym& row, const Sym& position) const;

  const Node& anchor;
  const Node* operand;
  const Shape& sizes;
  const Dims dims;
  const DType dtype;
  const Sym length;
  Nest within;
  Nest across;
  /// Whether neighbours in memory belong to one row.
  bool lies_along_rows = true;
  /// Whether a vector of neighbouring rows needs only plain loads and stores.
  bool is_contiguous_across = false;
};

/// Where an element of a reduction's operand lies in its row, counted row-major as `argmax` gives it.
Sym position_in_row(const Node& reduce, const Index& index);

/// The highest or lowest value of a dtype.
Value extreme_of(Builder& out, DType dtype, bool highest);

/// An integer that is less where an element sorts earlier. NaNs are equal and greatest, and the two zeros are equal.
Value sort_key(Value x, bool descending);
DType sort_key_type(DType dtype);

}  // namespace fusee::kernel
