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

/// Python gets a description of the graph and gives back edits, so that it never holds a node that may die.
/// Nodes go by their positions; those of the added ones follow the graph's.
struct Edits {
  struct Added {
    Prim op;
    std::vector<size_t> operands;
    Attributes attributes;
  };

  std::vector<Added> added;
  std::map<size_t, size_t> replacements;
};

nb::object to_python(const Sym& size) { return size.is_constant() ? nb::cast(size.constant()) : nb::cast(size); }

nb::object to_python(const Shape& sizes) {
  nb::list items;
  for (const Sym& size : sizes) items.append(to_python(size));
  return items;
}

nb::object to_python(const Node& node, const Attribute& attribute) {
  if (const auto* size = std::get_if<Sym>(&attribute)) return to_python(*size);
  if (const auto* sizes = std::get_if<Shape>(&attribute)) return to_python(*sizes);
  if (const auto* text = std::get_if<std::string>(&attribute); text != nullptr && node.op == Prim::constant)
    return nb::bytes(text->data(), text->size());
  return std::visit([](const auto& value) { return nb::cast(value); }, attribute);
}

Attribute attribute_from(nb::handle object) {
  if (nb::isinstance<nb::bool_>(object)) return nb::cast<bool>(object);
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (nb::bytes bytes; nb::try_cast(object, bytes, false)) return std::string(bytes.c_str(), bytes.size());
  if (DType dtype{}; nb::try_cast(object, dtype, false)) return dtype;
  if (Sym size; nb::try_cast(object, size)) return size;
  if (Shape sizes; nb::try_cast(object, sizes)) return sizes;
  fail("a node cannot have the attribute {}", nb::repr(object).c_str());
}

bool is_pure(Prim op) { return op != Prim::input && traits_of(op).family < Family::storage; }

Edits ask(const std::shared_ptr<void>& function, const Graph& graph) {
  const nb::gil_scoped_acquire locked;
  std::unordered_map<const Node*, size_t> positions;
  nb::list nodes;
  for (const auto& node : graph.nodes) {
    nb::list operands;
    nb::list attributes;
    for (const Node* operand : node->operands) operands.append(positions.at(operand));
    for (const Attribute& attribute : node->attributes) attributes.append(to_python(*node, attribute));
    positions.emplace(node.get(), positions.size());
    nodes.append(nb::make_tuple(std::string(node->traits().name), operands, attributes, node->type.dtype,
                                to_python(node->sizes())));
  }
  using Described = std::vector<std::tuple<std::string, std::vector<size_t>, nb::list>>;
  const auto [added, replacements] = nb::cast<std::pair<Described, std::map<size_t, size_t>>>(held(function)(nodes));
  Edits edits{.replacements = replacements};
  for (const auto& [name, operands, attributes] : added) {
    const auto* traits = std::ranges::find(primitives, name, &PrimitiveTraits::name);
    require(traits != std::end(primitives) && is_pure(traits->op), "'{}' is no primitive that a pass may add", name);
    edits.added.push_back({traits->op, operands, {}});
    for (const nb::handle attribute : attributes) edits.added.back().attributes.push_back(attribute_from(attribute));
  }
  return edits;
}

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
  module.def("add_pass", [](std::string name, nb::object edit) {
    return add_pass(std::move(name),
                    [edit = hold(std::move(edit))](Graph& graph) { return apply(ask(edit, graph), graph); });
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
