// A call's nested arguments and results under `fusee.compile`, taken apart into their leaves and put together again.
#pragma once

#include <vector>

#include "python_objects.h"

namespace fusee {

/// A `Tree` of `_direct/trees.py`, which says what the kinds and the facts are.
struct Tree {
  enum class Kind : uint8_t { constant, number, tensor, sequence, mapping, object, repeated, unread, argument };

  explicit Tree(nanobind::handle node);

  /// A dataclass that is also a dict, as transformers' outputs are, has its `__dict__` as a last child.
  bool has_attributes() const { return kind == Kind::mapping && children.size() > nanobind::len(facts); }
  /// Whether it is a tensor or a container that can change.
  bool has_identity() const;

  Kind kind;
  nanobind::object type;
  nanobind::object facts;
  nanobind::tuple children;
};

/// Each node with its path, parents first.
nanobind::list walk(nanobind::handle tree);

/// The tensors among an operator's operands or results. PyTorch's trees take a hundred times as long.
nanobind::list tensors_in(nanobind::handle value);

/// What a call leaves behind in Python: its result, and the containers among its arguments that it has changed.
/// Make it before the call, and `finish` it afterwards.
class Outcome {
 public:
  Outcome(nanobind::handle call, nanobind::handle arguments);

  /// `tree` is then that of the result, or if containers changed, of it and of their new contents. `held` are a
  /// snapshot's paths. What the model holds is returned itself, and not as a copy.
  void finish(nanobind::handle result, const nanobind::dict& held);

  nanobind::list containers;
  /// The paths of those that have changed.
  nanobind::list changed;
  nanobind::object tree;
  /// The tensors and symbolic numbers in `tree`.
  nanobind::list leaves;

 private:
  /// For each container: its path, and what it held before the call.
  std::vector<std::pair<nanobind::object, std::vector<nanobind::object>>> before_;
};

void bind_trees(nanobind::module_& module);
void bind_transcript(nanobind::module_& module);

}  // namespace fusee
