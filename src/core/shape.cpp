#include "core/shape.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/join.h"

namespace fusee {
namespace {

Dims dims_longer_than_one(const Shape& sizes) {
  Dims dims = all_dims(static_cast<int>(sizes.size()));
  std::erase_if(dims, [&](int dim) { return sizes[dim] == 1; });
  return dims;
}

}  // namespace

std::string Type::str() const { return fmt::format("{}{}", name_of(dtype), text_of(sizes)); }

std::string text_of(const Shape& shape) {
  return "[" + join(shape, [](const Sym& size) { return size.str(); }) + "]";
}

Sym product(std::span<const Sym> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Sym(1), std::multiplies());
}

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * sizes[dim];
  return strides;
}

Dims all_dims(int rank) {
  Dims dims(rank);
  std::iota(dims.begin(), dims.end(), 0);
  return dims;
}

Dims inverse_permutation(const Dims& permutation) {
  Dims inverse(permutation.size());
  for (int dim = 0; dim < std::ssize(permutation); ++dim) inverse[permutation[dim]] = dim;
  return inverse;
}

bool contains(const Dims& dims, int dim) { return std::ranges::find(dims, dim) != dims.end(); }

Shape pick(const Shape& values, const Dims& dims) {
  Shape picked;
  for (int dim : dims) picked.push_back(values[dim]);
  return picked;
}

Shape as_shape(const Dims& dims) { return {dims.begin(), dims.end()}; }

Dims dims_by_stride(const Shape& strides) {
  Dims dims = all_dims(static_cast<int>(strides.size()));
  std::ranges::stable_sort(dims, std::greater(), [&](int dim) { return strides[dim].hint(); });
  return dims;
}

Sym offset_of(const Index& index, const Shape& strides) {
  return recombine(std::inner_product(index.begin(), index.end(), strides.begin(), Sym(0)));
}

Index unflatten(Sym flat, const Shape& sizes) {
  Index index(sizes.size());
  const Dims dims = dims_longer_than_one(sizes);
  for (size_t i = dims.size(); i-- > 1;) {
    index[dims[i]] = flat % sizes[dims[i]];
    flat = flat / sizes[dims[i]];
  }
  if (!dims.empty()) index[dims[0]] = flat;
  return index;
}

std::vector<ReshapeGroup> reshape_groups(const Shape& from, const Shape& to) {
  const Dims from_dims = dims_longer_than_one(from);
  const Dims to_dims = dims_longer_than_one(to);
  std::vector<ReshapeGroup> groups;
  ReshapeGroup open;
  Sym from_count = 1;
  Sym to_count = 1;
  // Hints only steer the search: a group closes when both products are the same expression.
  for (size_t f = 0, t = 0; f < from_dims.size() || t < to_dims.size();) {
    if (t == to_dims.size() || (f < from_dims.size() && from_count.hint() <= to_count.hint())) {
      open.from.push_back(from_dims[f]);
      from_count = from_count * from[from_dims[f++]];
    } else {
      open.to.push_back(to_dims[t]);
      to_count = to_count * to[to_dims[t++]];
    }
    if (from_count == to_count || (f == from_dims.size() && t == to_dims.size())) {
      groups.push_back(std::exchange(open, {}));
      from_count = to_count = 1;
    }
  }
  return groups;
}

Index reshape_index(const Index& index, const Shape& from, const Shape& to) {
  Index result(to.size());
  for (const ReshapeGroup& group : reshape_groups(from, to)) {
    const Sym flat = offset_of(pick(index, group.from), contiguous_strides(pick(from, group.from)));
    const Index positions = unflatten(flat, pick(to, group.to));
    for (size_t i = 0; i < positions.size(); ++i) result[group.to[i]] = positions[i];
  }
  return result;
}

}  // namespace fusee
