#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/packing.h"
#include "core/shape.h"
#include "graph/attributes.h"

namespace fusee {

struct LinkedKernel;

/// The `combine` of an `update` that only writes.
inline const std::string replacing = "replace";

/// How a value should lie in memory, if it is stored.
struct Layout {
  /// Dimensions from the outermost to the innermost. Empty means no preference, and is stored row-major.
  Dims order;
  /// If not 0, this many innermost dimensions form a row that is padded, so that rows fall into different cache sets.
  int padded_dims = 0;
};

/// An operation and the one value that it gives.
struct Node {
  Prim op = Prim::input;
  std::vector<Node*> operands;
  Attributes attributes;
  Type type;
  Layout layout;
  /// The operator and the user's line that this came from.
  std::shared_ptr<const std::string> origin;

  const PrimitiveTraits& traits() const { return traits_of(op); }
  bool is(Family family) const { return traits().family == family; }
  const Shape& sizes() const { return type.sizes; }
  int rank() const { return type.rank(); }

  // Each of these throws if the primitive has no such attribute.
#define FUSEE_ACCESSOR(accessor, Held, name) \
  const Held& accessor() const { return std::get<Held>(attribute(positions_of(name), name)); }
  FUSEE_ATTRIBUTES(FUSEE_ACCESSOR)
#undef FUSEE_ACCESSOR
#define FUSEE_ACCESSOR(accessor, name) \
  int accessor() const { return static_cast<int>(std::get<Sym>(attribute(positions_of(name), name)).constant()); }
  FUSEE_INTEGER_ATTRIBUTES(FUSEE_ACCESSOR)
#undef FUSEE_ACCESSOR
  Dims dims() const;
  /// How a `scatter`, a `scatter_reduce` or an `update` puts its values: `replacing`, or a kind of reduction.
  std::string combine() const;
  /// Whether it combines its values with what was there, instead of replacing that.
  bool accumulates() const { return combine() != replacing; }
  /// What a `full` node holds: a double, or a Sym.
  const Attribute& value() const { return attribute(positions_of("value"), "value"); }

  /// The layout's order, or row-major if it has none.
  Dims memory_order() const { return layout.order.empty() ? all_dims(rank()) : layout.order; }
  /// The innermost dimension of that order whose size is not 1, or -1.
  int innermost_dim() const;
  /// The value of a `full` node, unless it is symbolic.
  std::optional<double> number() const;

 private:
  const Attribute& attribute(const AttributePositions& positions, std::string_view name) const;
};

/// Typed SSA over tensors. Nodes are in the order in which they run.
struct Graph {
  /// The size symbols, by id.
  std::vector<Sym> sizes;
  std::vector<Guard> guards;
  std::vector<std::unique_ptr<Node>> nodes;
  std::vector<Node*> outputs;
  /// What the call-outs with the ids -1, -2, ... run.
  std::vector<std::shared_ptr<const LinkedKernel>> linked_kernels;
  /// Recipes for packed weights. Their results follow the caller's inputs, in this order.
  std::vector<Packing> packings;
  /// Given to the nodes that are added.
  std::shared_ptr<const std::string> origin;

  Sym add_size(int64_t lowest, int64_t hint);
  /// Appends a node, whose type follows from its operands.
  Node* add(Prim op, std::vector<Node*> operands, Attributes attributes = {});
  Node* input(const Type& type, const Shape& strides) {
    return add(Prim::input, {}, {type.dtype, type.sizes, strides});
  }
  Node* full(const Type& type, double value);
  /// A value in storage of its own, row-major.
  Node* copy(Node* value) { return add(Prim::copy, {value}, {contiguous_strides(value->sizes())}); }
  /// These two return `value` itself if they would not change it.
  Node* reshape(Node* value, const Shape& sizes);
  Node* permute(Node* value, const Dims& dims);
  /// The same operation as `node`, on another operand 0.
  Node* replay(const Node& node, Node* source);

  std::vector<Node*> inputs() const;
};

using Users = std::unordered_map<const Node*, std::vector<Node*>>;
/// Who reads each node, in order, with one entry per use.
Users users_of(const Graph& graph);

/// The value that a chain of views looks at.
const Node* viewed(const Node* node);
inline Node* viewed(Node* node) { return const_cast<Node*>(viewed(static_cast<const Node*>(node))); }

/// Where the element at `index` of a view lies in its operand.
Index source_index(const Node& view, const Index& index);

/// The type that a primitive gives. Throws if its operands or attributes do not fit it.
Type infer_type(Prim op, const std::vector<Type>& operands, const Attributes& attributes);

/// Throws unless every node is well typed, defined before its uses, and not read after an update replaced it.
void verify(const Graph& graph);

}  // namespace fusee
