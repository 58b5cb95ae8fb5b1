#pragma once

#include "dispatch/tensor.h"

namespace fusee {

/// Memory that tensors share in the user's program. In the graph it is a value that each write replaces.
struct Storage {
  /// The present contents, in the shape of the tensor that the storage was made for: its root.
  Node* contents = nullptr;
  /// How the root lies in eager's memory. Only `as_strided` asks, so it may be unknown.
  std::optional<Shape> strides;
  int writes = 0;
  /// The number of the branch or loop that it was made in, or 0.
  int region = 0;
};

/// A tensor's way into its storage.
struct Alias {
  std::shared_ptr<Storage> storage;
  /// The views and gathers that lead from the root to this tensor, each along operand 0.
  std::vector<Node*> steps;
  /// The number of writes that the steps have seen.
  int writes = 0;

  /// The present value. Replays the steps if the storage has been written since.
  Node* read();
  void write(Node* value);
  /// Whether the steps only reshape, permute and slice, so that no element of the root occurs twice.
  bool is_invertible() const;
  /// Whether each element of the root occurs exactly once.
  bool covers_storage() const;
};

/// A tensor with the Functionalize key, in new storage that holds `contents`.
Tensor with_new_storage(Node* contents);

/// A tensor that shares the storage of `source`. Steps along operand 0 lead from its present value to `view`.
Tensor view_of(Alias& source, Node* view);

}  // namespace fusee
