#include "dispatch/recording.h"

#include <algorithm>

#include "dispatch/alias.h"
#include "dispatch/complex_tensors.h"
#include "dispatch/functionalize.h"
#include "dispatch/trace.h"

namespace fusee {

void Recording::set_origin(std::string origin) {
  graph_.origin = std::make_shared<const std::string>(std::move(origin));
  control_flow_.forget_refusals();
}

Sym Recording::add_size(std::optional<int64_t> lowest, int64_t hint) {
  const Sym size = graph_.add_size(lowest.value_or(INT64_MIN), hint);
  if (lowest) graph_.guards.push_back({size - *lowest});
  return size;
}

bool Recording::assume_at_most(const Sym& a, const Sym& b) {
  const TraceScope scope = trace();
  return fusee::assume_at_most(a, b);
}

Tensor Recording::add_input(const StridedType& input) {
  Node* node = graph_.input(pair_type(input.type), pair_strides(input.type.dtype, input.strides));
  const Tensor tensor = with_new_storage(node);
  // It exists outside all bodies, even if one of them is the first to use it.
  tensor.alias->storage->region = 0;
  return inputs_.emplace_back(Input{node, from_pairs(tensor, input.type.dtype)}).tensor;
}

Tensor Recording::add_constant(const Tensor& host) {
  const TraceScope scope = trace();
  return in_new_storage(host);
}

Value Recording::call(const Operator& op, Stack positional, Keywords keywords) {
  const TraceScope scope = trace();
  const KeyScope factories_too({.included = {Key::functionalize}});
  const size_t first = graph_.nodes.size();
  try {
    return op.call_boxed(std::move(positional), std::move(keywords));
  } catch (const Error&) {
    // The caller may go on, with a call-out, say. Aliases may point to the new nodes, so they can only be disarmed.
    for (const auto& node : std::span(graph_.nodes).subspan(first))
      if (node->is(Family::control) && node->op != Prim::read && node->op != Prim::check)
        *node = {Prim::full,
                 {},
                 {node->type.dtype, node->sizes(), is_float(node->type.dtype) ? Attribute(0.0) : Sym()},
                 node->type};
    throw;
  }
}

void Recording::write(const Tensor& target, const Tensor& value) {
  const TraceScope scope = trace();
  fusee::write(target, value);
}

void Recording::clear_around(const Tensor& view, const Tensor& root) {
  const TraceScope scope = trace();
  const auto is_product = [](const auto& node) { return node->op == Prim::matmul || node->op == Prim::attention; };
  if (!view.alias->is_invertible() || is_complex(root.dtype()) || std::ranges::none_of(graph_.nodes, is_product))
    return;
  Node* kept = read(view);
  root.alias->write(graph_.full(read(root)->type, 0));
  view.alias->write(kept);
}

Tensors Recording::call_out(int id, const std::string& name, const std::vector<StridedTensor>& operands,
                            const Shape& integers, const std::vector<StridedType>& results) {
  const TraceScope scope = trace();
  std::vector<Node*> stored;
  for (const auto& [tensor, strides] : operands) {
    Node* value = read(tensor);
    // Eager's strides overlap after an expand or an unfold, and a copy's cannot.
    const bool keeps_strides = tensor.alias && tensor.alias->is_invertible() &&
                               std::ranges::none_of(strides, [](const Sym& stride) { return stride == 0; });
    if (value->op != Prim::input && value->op != Prim::update)
      value =
          keeps_strides ? graph_.add(Prim::copy, {value}, {pair_strides(tensor.dtype(), strides)}) : graph_.copy(value);
    stored.push_back(value);
  }
  Node* call = graph_.add(Prim::call_out, std::move(stored), {Sym(id), name, integers});
  Tensors values;
  for (const auto& [type, strides] : results) {
    const Type pairs = pair_type(type);
    Node* result = graph_.add(Prim::result, {call}, {pairs.dtype, pairs.sizes, pair_strides(type.dtype, strides)});
    values.push_back(from_pairs(with_new_storage(result), type.dtype));
  }
  return values;
}

Tensor Recording::collective(const Tensor& value, const Collective& collective) {
  const TraceScope scope = trace();
  require<Unsupported>(!is_complex(value.dtype()), "there are no collectives of complex numbers");
  if (collective.kind == "reduce_scatter")
    require(assume_equal(value.size(0) % collective.group.ranks, 0), "{} ranks cannot share {} rows evenly",
            collective.group.ranks, value.size(0).hint());
  return with_new_storage(add_collective(graph_, read(value), collective));
}

bool Recording::is_written(size_t input) const { return inputs_.at(input).tensor.alias->storage->writes > 0; }

bool Recording::has_distinct_elements(size_t input) {
  const Node& node = *inputs_.at(input).node;
  const Shape& strides = node.strides();
  const Dims outermost_first = dims_by_stride(strides);
  if (product(node.sizes()) == 0) return true;
  Sym extent = 1;
  for (auto dim = outermost_first.rbegin(); dim != outermost_first.rend(); ++dim) {
    if (node.sizes()[*dim] == 1) continue;
    if (!assume_at_most(extent, strides[*dim])) return false;
    extent = extent + (node.sizes()[*dim] - 1) * strides[*dim];
  }
  return true;
}

Graph Recording::finish(const std::vector<StridedTensor>& outputs) {
  const TraceScope scope = trace();
  for (const auto& [tensor, strides] : outputs)
    graph_.outputs.push_back(graph_.add(Prim::copy, {read(tensor)}, {pair_strides(tensor.dtype(), strides)}));

  std::vector<std::pair<Node*, Node*>> updates;
  for (const auto& [node, tensor, version] : inputs_) {
    Node* contents = read(tensor);
    if (contents == version) continue;
    // A view of an input that is updated first would show the new contents.
    const auto is_viewed = [&](const auto& earlier) { return earlier.first == viewed(contents); };
    updates.emplace_back(version, std::ranges::any_of(updates, is_viewed) ? graph_.copy(contents) : contents);
  }
  for (const auto& [input, contents] : updates) graph_.add(Prim::update, {input, input, contents}, {replacing});
  // Passes expect the inputs first, but a front end may add a weight when it is first used.
  std::ranges::stable_partition(graph_.nodes, [](const auto& node) { return node->op == Prim::input; });
  return std::move(graph_);
}

}  // namespace fusee
