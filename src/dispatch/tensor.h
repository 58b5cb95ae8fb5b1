#pragma once

#include <memory>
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

  DType dtype() const { return type.dtype; }
  const Shape& sizes() const { return type.sizes; }
  int rank() const { return type.rank(); }
  const Sym& size(int dim) const { return type.sizes.at(dim < 0 ? dim + rank() : dim); }
  Sym numel() const { return product(type.sizes); }
  /// A host tensor's elements, row-major.
  const std::string& bytes() const;
};

Tensor host_tensor(Type type, std::string row_major_bytes);
Tensor meta_tensor(Type type);
Tensor traced_tensor(Node* node);

}  // namespace fusee
