#include "compile/steps.h"

#include <algorithm>

#include "core/error.h"
#include "graph/text.h"
#include "kernel/fusion.h"
#include "kernel/generate.h"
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

class StepPlanner {
 public:
  StepPlanner(const Graph& graph, const kernel::Target& target)
      : graph_(graph), target_(target), stored_(kernel::choose_stored(graph)) {}

  Blueprint plan() {
    program_.size_count = static_cast<int>(graph_.sizes.size());
    program_.guards = graph_.guards;
    for (const Node* output : graph_.outputs) {
      const BufferId buffer{Space::output, static_cast<int>(program_.outputs.size())};
      require(owner_of(output)->op == Prim::copy && buffers_.emplace(owner_of(output), buffer).second,
              "each output must be a copy of its own");
      program_.outputs.push_back(view_of(output));
    }
    for (const auto& node : graph_.nodes)
      if (stored_.contains(node.get())) add(*node);
    const size_t kernel_count = functions_.size();
    for (auto& [name, function] : subroutines_) functions_.push_back(std::move(function));
    return {std::move(program_), std::move(functions_), kernel_count};
  }

 private:
  BufferId buffer_of(const Node* node) const { return buffers_.at(owner_of(node)); }
  BufferView view_of(const Node* node) const { return {buffer_of(node), node->type, kernel::strides_of(*node)}; }

  void allocate(const Node& node) {
    if (buffers_.contains(owner_of(&node))) return;
    buffers_[&node] = {Space::temporary, static_cast<int>(program_.temporaries.size())};
    program_.temporaries.push_back(
        {kernel::span_of(node.sizes(), kernel::strides_of(node)) * byte_size(node.type.dtype)});
  }

  void add(const Node& node) {
    if (node.op == Prim::input) {
      buffers_[&node] = {Space::input, program_.input_count++};
    } else if (node.op == Prim::constant) {
      buffers_[&node] = {Space::constant, static_cast<int>(program_.constants.size())};
      const auto bytes = std::as_bytes(std::span(node.text(2)));
      program_.constants.emplace_back(bytes.begin(), bytes.end());
    } else if (node.op == Prim::call_out) {
      CallOutStep step{.id = node.dim(0), .integers = node.shape(2)};
      for (const Node* operand : node.operands) step.operands.push_back(view_of(operand));
      call_steps_[&node] = program_.steps.size();
      program_.steps.emplace_back(std::move(step));
    } else if (allocate(node); node.op == Prim::result) {
      std::get<CallOutStep>(program_.steps[call_steps_.at(node.operands[0])]).results.push_back(view_of(&node));
    } else if (product(node.op == Prim::update ? node.operands[1]->sizes() : node.sizes()) != 0) {
      add_kernel(node);
    }
  }

  void add_kernel(const Node& node) {
    const kernel::Group group = kernel::extract_group(graph_, node, stored_);
    KernelStep step = step_for(group, node);
    for (const Node* source : group.sources) step.buffers.push_back(buffer_of(source));
    if (node.op != Prim::update) step.buffers.push_back(buffer_of(&node));
    if (kernel::may_fault(node))
      step.faults.push_back(
          {node.op == Prim::check_index ? Fault::Kind::index_out_of_range : Fault::Kind::division_by_zero,
           origin_of(node)});
    program_.steps.emplace_back(std::move(step));
  }

  const KernelStep& step_for(const kernel::Group& group, const Node& node) {
    const auto [entry, is_new] = steps_by_text_.try_emplace(to_text(group.graph));
    if (!is_new) return entry->second;
    try {
      kernel::Kernel generated = kernel::generate(group, functions_.size(), target_, subroutines_);
      entry->second = {.function = static_cast<int>(functions_.size()),
                       .tasks = generated.tasks,
                       .scratch_bytes = generated.scratch_bytes};
      functions_.push_back(std::move(generated.function));
    } catch (const Error& error) {
      fail("{}, in {}", error.what(), origin_of(node));
    }
    return entry->second;
  }

  const Graph& graph_;
  const kernel::Target& target_;
  const std::unordered_set<const Node*> stored_;
  Program program_;
  std::vector<kernel::Function> functions_;
  kernel::Subroutines subroutines_;
  std::unordered_map<const Node*, BufferId> buffers_;
  std::unordered_map<const Node*, size_t> call_steps_;
  std::unordered_map<std::string, KernelStep> steps_by_text_;
};

}  // namespace

Blueprint plan_steps(const Graph& graph, const kernel::Target& target) { return StepPlanner(graph, target).plan(); }

}  // namespace fusee
