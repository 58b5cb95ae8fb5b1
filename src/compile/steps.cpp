#include "compile/steps.h"

#include "compile/notes.h"
#include "core/error.h"
#include "kernel/placement.h"

namespace fusee {
namespace {

using Space = BufferId::Space;

/// The node that gave a value its storage.
const Node* owner_of(const Node* node) {
  while (node->op == Prim::update) node = node->operands[0];
  return node;
}

std::string origin_of(const Node& node) { return node.origin ? *node.origin : std::string(node.traits().name); }

Sym bytes_of(const Node& node) {
  return kernel::span_of(node.sizes(), kernel::strides_of(node)) * byte_size(node.type.dtype);
}

}  // namespace

void StepPlanner::plan(FunctionRef<void(const Node&)> compute) {
  program.size_count = static_cast<int>(graph.sizes.size());
  program.guards = graph.guards;
  for (const auto& node : graph.nodes)
    if (node->op == Prim::update) written_.insert(node->operands[0]);
  for (const Node* output : graph.outputs) {
    const BufferId buffer{Space::output, static_cast<int>(program.outputs.size())};
    require(owner_of(output)->op == Prim::copy && buffers_.emplace(owner_of(output), buffer).second,
            "each output must be a copy of its own");
    program.outputs.push_back(view_of(output));
  }
  for (const auto& node : graph.nodes)
    if (stored.contains(node.get())) with_origin(*node, [&] { add(*node, compute); });
}

BufferId StepPlanner::buffer_of(const Node* node) const { return buffers_.at(owner_of(node)); }
BufferView StepPlanner::view_of(const Node* node) const {
  return {buffer_of(node), node->type, kernel::strides_of(*node)};
}

std::vector<BufferId> StepPlanner::buffers_for(const std::vector<const Node*>& sources, const Node& root) const {
  std::vector<BufferId> buffers;
  for (const Node* source : sources) buffers.push_back(buffer_of(source));
  if (root.op != Prim::update) buffers.push_back(buffer_of(&root));
  return buffers;
}

BufferId StepPlanner::add_temporary(const Sym& bytes) {
  program.temporaries.push_back({bytes});
  return {Space::temporary, static_cast<int>(program.temporaries.size()) - 1};
}

bool StepPlanner::is_settled(const Node* node) const {
  return node->op == Prim::constant || (node->op == Prim::input && !written_.contains(node));
}

void StepPlanner::add(const Node& node, FunctionRef<void(const Node&)> compute) {
  if (node.op == Prim::input) {
    buffers_[&node] = {Space::input, static_cast<int>(program.inputs.size())};
    program.inputs.push_back({node.type, kernel::strides_of(node), bytes_of(node), written_.contains(&node)});
  } else if (node.op == Prim::constant) {
    buffers_[&node] = {Space::constant, static_cast<int>(program.constants.size())};
    const auto bytes = std::as_bytes(std::span(node.text(2)));
    program.constants.emplace_back(bytes.begin(), bytes.end());
  } else if (node.op == Prim::call_out) {
    CallOutStep step{.id = node.dim(0), .integers = node.shape(2)};
    for (const Node* operand : node.operands) step.operands.push_back(view_of(operand));
    call_steps_[&node] = program.steps.size();
    program.steps.emplace_back(std::move(step));
    program.notes.push_back(note_for(node, stored));
  } else {
    if (!buffers_.contains(owner_of(&node))) buffers_[&node] = add_temporary(bytes_of(node));
    if (node.op == Prim::result) {
      std::get<CallOutStep>(program.steps[call_steps_.at(node.operands[0])]).results.push_back(view_of(&node));
    } else if (product(node.op == Prim::update ? node.operands[1]->sizes() : node.sizes()) != 0) {
      compute(node);
      program.notes.push_back(note_for(node, stored));
    }
  }
}

void with_origin(const Node& node, FunctionRef<void()> work) {
  try {
    work();
  } catch (const Unsupported& error) {
    fail<Unsupported>("{}, in {}", error.what(), origin_of(node));
  } catch (const Error& error) {
    fail("{}, in {}", error.what(), origin_of(node));
  }
}

Fault fault_of(const Node& node) {
  return {node.op == Prim::check_index ? Fault::Kind::index_out_of_range : Fault::Kind::division_by_zero,
          origin_of(node)};
}

}  // namespace fusee
