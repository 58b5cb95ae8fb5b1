#include "dispatch/alias.h"

#include <algorithm>

#include "core/error.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/control_flow_state.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

bool changes_dtype(const Node* step) { return step->op == Prim::bitcast || step->op == Prim::repack; }
bool only_rearranges(const Node* step) {
  return step->op == Prim::reshape || step->op == Prim::permute || changes_dtype(step);
}

Tensor functional_tensor(const Type& type, Alias alias) {
  return {.type = type, .keys = {Key::functionalize, Key::trace}, .alias = std::make_shared<Alias>(std::move(alias))};
}

/// The step's operand, changed so that the step gives `value`.
Node* invert(Graph& graph, const Node& step, Node* value) {
  if (changes_dtype(&step)) {
    const DType dtype = step.operands[0]->type.dtype;
    require<Unsupported>(dtype != DType::boolean, "bools are written through a view as another dtype");
    return graph.add(step.op, {value}, {dtype});
  }
  if (negates(&step)) return graph.replay(step, value);
  if (step.op == Prim::reshape) return graph.reshape(value, step.operands[0]->sizes());
  if (step.op == Prim::permute) return graph.permute(value, inverse_permutation(step.dims()));
  return graph.add(Prim::slice_scatter, {step.operands[0], value}, {step.dim(), step.start(), step.step()});
}

/// Works for any steps: applied to the root's positions, they tell where each element of `value` belongs.
Node* scatter_through(Graph& graph, Node* root, const std::vector<Node*>& steps, Node* value) {
  require<Unsupported>(std::ranges::none_of(steps, changes_dtype) && std::ranges::none_of(steps, negates),
                       "a view that is written both changes the dtype or the sign and gathers or repeats elements");
  const Sym count = product(root->sizes());
  Node* positions = graph.reshape(graph.add(Prim::iota, {}, {count}), root->sizes());
  for (const Node* step : steps) positions = graph.replay(*step, positions);
  if (value->rank() == 0) {
    value = graph.reshape(value, {1});
    positions = graph.reshape(positions, {1});
  }
  return graph.reshape(graph.add(Prim::scatter, {graph.reshape(root, {count}), value, positions}, {false}),
                       root->sizes());
}

}  // namespace

Node* Alias::read() {
  if (steps.empty()) return storage->contents;
  if (writes != storage->writes) {
    Node* value = storage->contents;
    for (Node*& step : steps) value = step = traced_graph().replay(*step, value);
    writes = storage->writes;
  }
  return steps.back();
}

void Alias::write(Node* value) {
  Graph& graph = traced_graph();
  if (is_invertible()) {
    read();
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) value = invert(graph, **step, value);
  } else {
    value = scatter_through(graph, storage->contents, steps, value);
  }
  if (ControlFlow* flow = traced_control_flow()) flow->note_write(storage);
  storage->contents = value;
  ++storage->writes;
}

bool Alias::is_invertible() const {
  return std::ranges::all_of(
      steps, [](const Node* step) { return only_rearranges(step) || negates(step) || step->op == Prim::slice; });
}

bool Alias::covers_storage() const { return std::ranges::all_of(steps, only_rearranges); }

Tensor with_new_storage(Node* contents) {
  const ControlFlow* flow = traced_control_flow();
  const Storage storage{.contents = contents, .region = flow != nullptr ? flow->region() : 0};
  return functional_tensor(contents->type, {.storage = std::make_shared<Storage>(storage)});
}

Tensor view_of(Alias& source, Node* view) {
  const Node* start = source.read();
  std::vector<Node*> added;
  for (Node* step = view; step != start; step = step->operands[0]) {
    require(step->is(Family::view) || step->op == Prim::gather || changes_dtype(step) || negates(step),
            "a view cannot be made with {}", step->traits().name);
    added.push_back(step);
  }
  Alias alias{source.storage, source.steps, source.storage->writes};
  alias.steps.insert(alias.steps.end(), added.rbegin(), added.rend());
  return functional_tensor(view->type, std::move(alias));
}

}  // namespace fusee
