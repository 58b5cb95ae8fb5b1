#include "compile/steps.h"

#include <algorithm>

#include "compile/notes.h"
#include "core/error.h"
#include "core/interrupts.h"
#include "graph/collective.h"
#include "graph/text.h"
#include "kernel/fusion/fusion.h"
#include "kernel/fusion/placement.h"

namespace fusee {
namespace {

using Space = BufferId::Space;

bool works_in_place(const Node& node) {
  return node.op == Prim::update || node.op == Prim::wait ||
         (node.op == Prim::collective && collective_of(node).kind == "all_reduce");
}

/// The node that gave a value its storage.
const Node* owner_of(const Node* node) {
  while (works_in_place(*node)) node = node->operands[0];
  return node;
}

std::string origin_of(const Node& node) { return node.origin ? *node.origin : std::string(node.traits().name); }

Sym bytes_of(const Node& node) {
  return kernel::span_of(node.sizes(), kernel::strides_of(node)) * byte_size(node.type.dtype);
}

bool takes_indices(const Node& node) { return node.op == Prim::gather || node.op == Prim::check_index; }

}  // namespace

StepPlanner::StepPlanner(const Graph& graph, std::unordered_set<const Node*> stored, const Planning& planning)
    : graph_(graph), planning_(planning), stored_(std::move(stored)) {
  if (!planning.fuses_rows) return;
  for (const kernel::FusedOutputs& outputs : kernel::fuse_rows(graph, stored_, planning.fuses_after_collectives))
    for (const Node* output : outputs) fused_[output] = outputs;
}

void StepPlanner::plan(FunctionRef<void(Work)> compute) {
  program.size_count = static_cast<int>(graph_.sizes.size());
  for (const auto& node : graph_.nodes)
    if (node->op == Prim::update) written_.insert(node->operands[0]);
  if (planning_.excerpt != nullptr) return plan_excerpt(*planning_.excerpt, compute);
  program.guards = graph_.guards;
  for (const Node* output : graph_.outputs) {
    const Node* owner = owner_of(output);
    require((owner->op == Prim::copy || owner->op == Prim::result) && !buffers_.contains(owner),
            "each output must be a copy of its own, or the result of a call-out");
    add_output(output);
  }
  for (const auto& node : graph_.nodes)
    if (stored_.contains(node.get())) with_origin(*node, [&] { add(*node, compute); });
}

void StepPlanner::plan_excerpt(Excerpt& excerpt, FunctionRef<void(Work)> compute) {
  const kernel::FusedOutputs roots = roots_of(*excerpt.node);
  const kernel::Group group = group_for(*excerpt.node);
  for (const Node* source : group.sources) {
    if (buffers_.contains(owner_of(source))) continue;
    if (is_settled(source)) excerpt.weights.push_back(program.inputs.size());
    add_input(*source, std::ranges::count(roots, owner_of(source), owner_of) > 0);
  }
  excerpt.has_indices = std::ranges::any_of(group.graph.nodes, [](const auto& node) { return takes_indices(*node); });
  for (const Node* root : roots)
    if (root->op != Prim::update) add_output(root);
  compute(work_for(*excerpt.node));
  program.notes.emplace_back();
}

void StepPlanner::add_input(const Node& node, bool is_written) {
  buffers_[owner_of(&node)] = {Space::input, static_cast<int>(program.inputs.size())};
  program.inputs.push_back({node.type, kernel::strides_of(node), bytes_of(node), is_written});
}

void StepPlanner::add_output(const Node* node) {
  buffers_[owner_of(node)] = {Space::output, static_cast<int>(program.outputs.size())};
  program.outputs.push_back(view_of(node));
}

BufferId StepPlanner::buffer_of(const Node* node) const { return buffers_.at(owner_of(node)); }
BufferView StepPlanner::view_of(const Node* node) const {
  return {buffer_of(node), node->type, kernel::strides_of(*node)};
}

kernel::FusedOutputs StepPlanner::roots_of(const Node& node) const {
  return fused_.contains(&node) ? fused_.at(&node) : kernel::FusedOutputs{&node};
}

kernel::Group StepPlanner::group_for(const Node& node) const {
  if (!fused_.contains(&node)) return kernel::extract_group(graph_, node, stored_);
  const kernel::FusedOutputs& roots = fused_.at(&node);
  std::unordered_set<const Node*> inputs;
  std::ranges::copy_if(stored_, std::inserter(inputs, inputs.end()),
                       [&](const Node* x) { return std::ranges::count(roots, x) == 0; });
  return kernel::extract_fused(graph_, roots, inputs);
}

StepPlanner::Work StepPlanner::work_for(const Node& node) const {
  Work work{&node, group_for(node)};
  work.text = to_text(work.group.graph);
  if (planning_.sites != nullptr) work.group.knobs = planning_.sites->visit(work.text, &node, program.notes.size());
  for (const Node* source : work.group.sources) work.buffers.push_back(buffer_of(source));
  for (const Node* root : roots_of(node)) {
    work.written.push_back(buffer_of(root));
    if (root->op != Prim::update) work.buffers.push_back(buffer_of(root));
  }
  return work;
}

BufferId StepPlanner::add_temporary(const Sym& bytes) {
  program.temporaries.push_back({bytes});
  return {Space::temporary, static_cast<int>(program.temporaries.size()) - 1};
}

bool StepPlanner::is_settled(const Node* node) const {
  return node->op == Prim::constant || (node->op == Prim::input && !written_.contains(node));
}

void StepPlanner::add(const Node& node, FunctionRef<void(Work)> compute) {
  if (node.op == Prim::input) {
    add_input(node, written_.contains(&node));
  } else if (node.op == Prim::constant) {
    buffers_[&node] = {Space::constant, static_cast<int>(program.constants.size())};
    const auto bytes = std::as_bytes(std::span(node.bytes()));
    program.constants.emplace_back(bytes.begin(), bytes.end());
  } else if (node.op == Prim::call_out) {
    CallOutStep step{.id = node.call_id(), .integers = node.integers()};
    for (const Node* operand : node.operands) step.operands.push_back(view_of(operand));
    call_steps_[&node] = program.steps.size();
    program.steps.emplace_back(std::move(step));
    program.notes.push_back(note_for(node, stored_));
  } else {
    if (!buffers_.contains(owner_of(&node))) buffers_[&node] = add_temporary(bytes_of(node));
    if (node.op == Prim::result) {
      std::get<CallOutStep>(program.steps[call_steps_.at(node.operands[0])]).results.push_back(view_of(&node));
    } else if (node.op == Prim::collective || node.op == Prim::wait) {
      add_transfer(node);
    } else if (const auto fused = fused_.find(&node); fused != fused_.end()) {
      if (&node != fused->second.back()) return;
      compute(work_for(node));
      program.notes.push_back(note_for(fused->second, stored_));
    } else if (kernel::is_wide_concat(node)) {
      add_parts(node, node, compute);
    } else if (node.op == Prim::copy && kernel::is_wide_concat(*node.operands[0]) &&
               !stored_.contains(node.operands[0])) {
      add_parts(node, *node.operands[0], compute);
    } else if (product(node.op == Prim::update ? node.operands[1]->sizes() : node.sizes()) != 0) {
      compute(work_for(node));
      program.notes.push_back(note_for(node, stored_));
    }
  }
}

void StepPlanner::add_parts(const Node& root, const Node& concat, FunctionRef<void(Work)> compute) {
  if (product(concat.sizes()) == 0) return;
  Sym start = 0;
  for (const std::span<Node* const> parts : kernel::parts_by_kernel(concat)) {
    poll_interrupts();
    Work work{&root, kernel::extract_parts(graph_, root, parts, concat.dim(), start, stored_)};
    const Graph& own = work.group.graph;
    const Sym length = work.group.root().operands[1]->sizes()[concat.dim()];
    if (length == 0) continue;
    start = start + length;
    work.text = to_text(own);
    for (const Node* source : work.group.sources) work.buffers.push_back(buffer_of(source));
    work.written = {buffer_of(&root)};
    const std::vector<Node*> inputs = own.inputs();
    Note note = note_for(work.group.root(), {inputs.begin(), inputs.end()});
    note.operation = concat.traits().name;
    note.origins = {origin_of(concat)};
    compute(std::move(work));
    program.notes.push_back(std::move(note));
  }
}

/// The wait names the same buffers as the start, which keeps their slots from others in between.
void StepPlanner::add_transfer(const Node& node) {
  const Node* start = node.op == Prim::wait ? node.operands[0] : &node;
  const int id = transfers_.try_emplace(start, transfers_.size()).first->second;
  program.steps.emplace_back(CallOutStep{id,
                                         {view_of(start->operands[0])},
                                         {view_of(start)},
                                         collective_of(node).counts,
                                         start == &node ? Phase::start : Phase::wait});
  program.notes.push_back({.operation = (start == &node ? "" : "wait for ") + collective_of(node).kind,
                           .origins = {origin_of(node)},
                           .call_out = id});
}

void with_origin(const Node& node, FunctionRef<void()> work) {
  poll_interrupts();
  try {
    work();
  } catch (const Unsupported& error) {
    fail<Unsupported>("{}, in {}", error.what(), origin_of(node));
  } catch (const Error& error) {
    fail("{}, in {}", error.what(), origin_of(node));
  }
}

Fault fault_of(const Node& node) {
  const bool divides = kernel::may_fault(node) && node.op != Prim::check_index;
  return {divides ? Fault::Kind::division_by_zero : Fault::Kind::index_out_of_range, origin_of(node)};
}

}  // namespace fusee
