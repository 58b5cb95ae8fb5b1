#pragma once

#include <memory>
#include <span>
#include <string>

#include "dispatch/keys.h"
#include "graph/graph.h"

namespace fusee {

struct Alias;

/// What operators take and give. Its keys say what stands behind it: an alias of mutable storage (Functionalize),
/// a node (Trace), nothing (Meta) or bytes (CPU).
struct Tensor {
  Type type;
  KeySet keys;
  Node* node = nullptr;
  std::shared_ptr<const std::string> data;
  std::shared_ptr<Alias> alias;
  /// Stands for a Python number, whose width does not take part in type promotion.
  bool is_wrapped_number = false;
  /// Instead of `data`: memory that a running program lends to a kernel until it returns.
  std::byte* lent = nullptr;

  DType dtype() const { return type.dtype; }
  const Shape& sizes() const { return type.sizes; }
  int rank() const { return type.rank(); }
  const Sym& size(int dim) const { return type.sizes.at(dim < 0 ? dim + rank() : dim); }
  Sym numel() const { return product(type.sizes); }
  /// A host tensor's elements, row-major.
  const std::string& bytes() const;
  /// Where they lie, lent or not. A kernel writes only to its results, and to what its schema marks as written.
  std::byte* address() const;
  /// The same, typed. Throws if T is not of the dtype's size and kind. Integers of their size stand for narrow floats.
  template <class T>
  std::span<T> elements() const {
    const size_t count = count_as(sizeof(T), std::is_floating_point_v<T>);
    return {reinterpret_cast<T*>(address()), count};
  }
  size_t count_as(size_t element_bytes, bool is_real) const;
};

Tensor host_tensor(Type type, std::string row_major_bytes);
/// A host tensor for a kernel to fill.
Tensor empty_tensor(const Type& type);
Tensor meta_tensor(Type type);
Tensor traced_tensor(Node* node);

}  // namespace fusee
