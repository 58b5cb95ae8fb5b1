#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/sym.h"

namespace fusee {

using Shape = std::vector<Sym>;
/// One position per dimension.
using Index = std::vector<Sym>;
using Dims = std::vector<int>;

struct Type {
  DType dtype = DType::f32;
  Shape sizes;

  int rank() const { return static_cast<int>(sizes.size()); }
  std::string str() const;
  bool operator==(const Type&) const = default;
};

/// A condition on sizes that held while tracing and that every call must meet: `value >= 0`, or `value == 0`.
struct Guard {
  Sym value;
  bool is_equality = false;

  bool operator==(const Guard&) const = default;
};

std::string text_of(const Shape& shape);
Sym product(std::span<const Sym> sizes);
Shape contiguous_strides(const Shape& sizes);

/// 0, 1, ..., rank - 1.
Dims all_dims(int rank);
Dims inverse_permutation(const Dims& permutation);
bool contains(const Dims& dims, int dim);
/// The entries of `values` at `dims`.
Shape pick(const Shape& values, const Dims& dims);
Shape as_shape(const Dims& dims);
/// The dimensions from the largest stride to the smallest, as they are in the traced example.
Dims dims_by_stride(const Shape& strides);

/// The offset of an element, with contiguous dimensions merged.
Sym offset_of(const Index& index, const Shape& strides);
/// The position of the `flat`-th element in row-major order.
Index unflatten(Sym flat, const Shape& sizes);

/// Dimensions of two shapes that hold the same elements: a reshape maps each group by itself.
struct ReshapeGroup {
  Dims from;
  Dims to;
};

/// The smallest such groups. Dimensions of size 1 are in none.
std::vector<ReshapeGroup> reshape_groups(const Shape& from, const Shape& to);
/// Where the element at `index` of a tensor of shape `from` lies once it is reshaped to `to`.
Index reshape_index(const Index& index, const Shape& from, const Shape& to);

}  // namespace fusee
