// Passes and patterns that are written in Python.

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "dispatch/functionalize.h"
#include "dispatch/recording.h"
#include "dispatch/trace.h"
#include "graph/resemblance.h"
#include "graph/rewrite.h"
#include "held_object.h"
#include "passes/user_passes.h"

namespace nb = nanobind;

namespace fusee {
namespace {

/// `fusee.Node`: a primitive and the value that it gives. It is a copy, so that Python never holds a node that may die.
struct UserNode {
  std::string op;
  nb::tuple operands;
  nb::object attributes;
  /// None for a node that a pass has made.
  nb::object dtype;
  nb::object shape;
};

/// What a pass has asked for. Nodes go by their positions; those of the added ones follow the graph's.
struct Edits {
  struct Added {
    Prim op;
    std::vector<size_t> operands;
    Attributes attributes;
  };

  std::vector<Added> added;
  std::map<size_t, size_t> replacements;
};

bool is_pure(Prim op) { return op != Prim::input && traits_of(op).family < Family::storage; }

/// One run of a pass that is written in Python. It needs the GIL.
class PassCall {
 public:
  /// `dtypes` holds PyTorch's dtype for each of ours.
  PassCall(std::string_view name, nb::handle dtypes) : name_(name), dtypes_(dtypes) {}

  Edits run(nb::handle function, const Graph& graph) {
    std::unordered_map<const Node*, nb::object> copies;
    nb::list nodes;
    for (const auto& node : graph.nodes) {
      const nb::object copy = nb::cast(UserNode{
          std::string(node->traits().name), tuple_of(node->operands, [&](const Node* it) { return copies.at(it); }),
          tuple_of(node->attributes, [&](const Attribute& it) { return to_python(*node, it); }),
          to_python(node->type.dtype), to_python(node->sizes())});
      positions_.emplace(copy.ptr(), positions_.size());
      nodes.append(copies[node.get()] = copy);
    }
    const nb::object replacements = function(nodes);
    if (replacements.is_none()) return {};
    const auto refuse = [&] { refuse_as("must return a dict from nodes of its graph to their replacements"); };
    if (!nb::isinstance(replacements, nb::module_::import_("collections.abc").attr("Mapping"))) refuse();
    for (const nb::handle item : nb::list(replacements.attr("items")())) {
      const auto old = positions_.find(nb::object(item[0]).ptr());
      if (old == positions_.end() || old->second >= graph.nodes.size()) refuse();
      const size_t position = old->second;
      edits_.replacements[position] = position_of(item[1]);
    }
    return std::move(edits_);
  }

 private:
  [[noreturn]] void refuse_as(std::string_view problem) const {
    throw nb::type_error(fmt::format("fusee: the pass '{}' {}.", name_, problem).c_str());
  }

  template <class Range, class Convert>
  static nb::tuple tuple_of(const Range& range, Convert convert) {
    nb::list items;
    for (const auto& item : range) items.append(convert(item));
    return nb::tuple(items);
  }

  /// Each symbolic size is one object, so that equal shapes compare equal.
  nb::object to_python(const Sym& size) {
    return size.is_constant() ? nb::cast(size.constant())
                              : sizes_.try_emplace(size.str(), nb::cast(size)).first->second;
  }

  nb::object to_python(const Shape& sizes) {
    return tuple_of(sizes, [&](const Sym& size) { return to_python(size); });
  }

  nb::object to_python(DType dtype) const { return dtypes_[static_cast<size_t>(dtype)]; }

  nb::object to_python(const Node& node, const Attribute& attribute) {
    if (const auto* size = std::get_if<Sym>(&attribute)) return to_python(*size);
    if (const auto* sizes = std::get_if<Shape>(&attribute)) return to_python(*sizes);
    if (const auto* dtype = std::get_if<DType>(&attribute)) return to_python(*dtype);
    if (const auto* text = std::get_if<std::string>(&attribute); text != nullptr && node.op == Prim::constant)
      return nb::bytes(text->data(), text->size());
    return std::visit([](const auto& value) { return nb::cast(value); }, attribute);
  }

  Attribute attribute_from(nb::handle object) const {
    if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
    if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
    if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
    if (nb::bytes bytes; nb::try_cast(object, bytes, false)) return std::string(bytes.c_str(), bytes.size());
    for (size_t number = 0; number < nb::len(dtypes_); ++number)
      if (object.is(dtypes_[number])) return static_cast<DType>(number);
    if (Sym size; nb::try_cast(object, size)) return size;
    if (Shape sizes; nb::try_cast(object, sizes)) return sizes;
    fail("a node cannot have the attribute {}", nb::repr(object).c_str());
  }

  /// Adds the node, after its operands, unless it is known.
  size_t position_of(nb::handle object) {
    if (!nb::isinstance<UserNode>(object))
      refuse_as(fmt::format("gives {} where a fusee.Node belongs", nb::repr(object).c_str()));
    if (const auto known = positions_.find(object.ptr()); known != positions_.end()) return known->second;
    const auto& node = nb::cast<const UserNode&>(object);
    const auto* traits = std::ranges::find(primitives, node.op, &PrimitiveTraits::name);
    require(traits != std::end(primitives) && is_pure(traits->op), "'{}' is no primitive that a pass may add", node.op);
    Edits::Added added{traits->op};
    for (const nb::handle operand : node.operands) added.operands.push_back(position_of(operand));
    for (const nb::handle attribute : node.attributes) added.attributes.push_back(attribute_from(attribute));
    edits_.added.push_back(std::move(added));
    return positions_.emplace(object.ptr(), positions_.size()).first->second;
  }

  std::string_view name_;
  nb::handle dtypes_;
  std::map<std::string, nb::object> sizes_;
  std::unordered_map<PyObject*, size_t> positions_;
  Edits edits_;
};

int apply(const Edits& edits, Graph& graph) {
  std::vector<Node*> old(graph.nodes.size());
  std::ranges::transform(graph.nodes, old.begin(), [](const auto& node) { return node.get(); });
  size_t position = 0;
  return rewrite_many(graph, [&](Node& node, Replacements& replacements) {
    const size_t here = position++;
    if (!edits.replacements.contains(here)) return;
    require(is_pure(node.op), "a pass cannot replace a node of the kind '{}'", node.traits().name);
    std::map<size_t, Node*> built;
    const std::function<Node*(size_t)> build = [&](size_t wanted) {
      if (wanted < old.size()) {
        require(wanted <= here, "a replacement uses a node that comes after the one that it replaces");
        return replacements.contains(old[wanted]) ? replacements[old[wanted]] : old[wanted];
      }
      if (built.contains(wanted)) return built[wanted];
      const Edits::Added& added = edits.added.at(wanted - old.size());
      std::vector<Node*> operands(added.operands.size());
      std::ranges::transform(added.operands, operands.begin(), build);
      return built[wanted] = graph.add(added.op, std::move(operands), added.attributes);
    };
    Node* replacement = build(edits.replacements.at(here));
    require(replacement->type.dtype == node.type.dtype &&
                std::ranges::equal(replacement->sizes(), node.sizes(), {}, &Sym::hint, &Sym::hint),
            "a {} cannot replace a {}", replacement->type.str(), node.type.str());
    if (replacement != &node) replacements[&node] = replacement;
  });
}

const Node* node_in(Recording& recording, const Tensor& tensor) {
  const TraceScope trace(recording.graph());
  return read(tensor);
}

uintptr_t id_of(const Node* node) { return reinterpret_cast<uintptr_t>(node); }

std::vector<std::vector<std::vector<uintptr_t>>> find_resemblances(Recording& example, const Tensor& result,
                                                                   Recording& recording, const Tensor& tensor) {
  std::vector<std::vector<std::vector<uintptr_t>>> ways;
  for (const Candidates& way :
       resemblances(node_in(example, result), example.graph().inputs(), node_in(recording, tensor))) {
    ways.emplace_back();
    for (const std::vector<const Node*>& nodes : way)
      std::ranges::transform(nodes, ways.back().emplace_back(nodes.size()).begin(), id_of);
  }
  return ways;
}

}  // namespace

void bind_rewrites(nb::module_& module) {
  nb::class_<UserNode>(module, "Node", "A primitive and the value that it gives.")
      .def(
          "__init__",
          [](UserNode* place, std::string op, nb::handle operands, nb::object attributes) {
            new (place) UserNode{std::move(op), nb::tuple(operands), std::move(attributes), nb::none(), nb::none()};
          },
          nb::arg("op"), nb::arg("operands") = nb::tuple(), nb::arg("attributes") = nb::tuple())
      .def_ro("op", &UserNode::op)
      .def_ro("operands", &UserNode::operands)
      .def_ro("attributes", &UserNode::attributes)
      .def_ro("dtype", &UserNode::dtype)
      .def_ro("shape", &UserNode::shape)
      .def("__repr__", [](const UserNode& node) {
        return nb::str("Node(op={!r}, attributes={!r}, dtype={}, shape={})")
            .format(node.op, node.attributes, node.dtype, node.shape);
      });
  module.def("add_pass", [](const std::string& name, nb::object function, nb::object dtypes) {
    return add_pass(name, [name, function = hold(std::move(function)), dtypes = hold(std::move(dtypes))](Graph& graph) {
      const Edits edits = [&] {
        const WithGil locked;
        return PassCall(name, held(dtypes)).run(held(function), graph);
      }();
      return apply(edits, graph);
    });
  });
  module.def("add_pattern_name", [](std::string name) { return add_pass(std::move(name), nullptr); });
  module.def("node_id", [](Recording& recording, const Tensor& tensor) { return id_of(node_in(recording, tensor)); });
  module.def("resemblances", find_resemblances);
  module.def("is_computed", [](Recording& recording, const Tensor& tensor) {
    return underlying(node_in(recording, tensor))->op != Prim::input;
  });
  module.def("same_computation", [](Recording& recording, const Tensor& a, const Tensor& b) {
    return same_computation(node_in(recording, a), node_in(recording, b));
  });
}

}  // namespace fusee
