// Where a batch's sequences and their tokens lie among a value's dimensions, and how operations carry them along.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace fusee {

/// One factor of a dimension: its position is `index[dim] / inner % size`.
struct Axis {
  int dim = 0;
  Sym inner = 1;
  Sym size;

  bool operator==(const Axis&) const = default;
};

/// A row is all elements with one position on both. An axis is missing if the value is the same all along it, or if
/// there is only one sequence.
struct Axes {
  std::optional<Axis> sequence;
  std::optional<Axis> token;

  bool operator==(const Axes&) const = default;
};

/// A whole dimension, unless its size is 1.
std::optional<Axis> axis_at(const Shape& sizes, int dim);
std::optional<Sym> exact_quotient(const Sym& a, const Sym& b);

/// The axes of an operand, if each row of the result needs only the same row of it.
std::optional<Axes> operand_axes(const Node& node, size_t operand, const Axes& of_result);
/// The inverse of that.
std::optional<Axes> result_axes(const Node& node, size_t operand, const Axes& of_operand);
/// The axes of a gather's result, if its indices for these axes of its source are the result's own positions.
std::optional<Axes> gathered_axes(const Node& gather, const Axes& of_source);

/// A shape in which each axis is a dimension of its own. A missing one has the size 1.
struct SplitShape {
  Shape sizes;
  /// What each dimension is of the original shape.
  std::vector<Axis> parts;
  int sequence = 0;
  int token = 0;

  bool is_axis(int dim) const { return dim == sequence || dim == token; }
};

SplitShape split_shape(const Shape& sizes, const Axes& axes);
/// Gives the axes that are there other sizes.
Shape resized(Shape sizes, const Axes& axes, const Sym& sequences, const Sym& tokens);

/// False only if a value is certain to be the same all along `dim`, once it is reshaped to `sizes`.
bool may_vary_along(const Node& node, const Shape& sizes, int dim);

}  // namespace fusee
