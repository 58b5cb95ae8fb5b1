#include "compile/compile_module.h"

#include <algorithm>

#include "compile/split_module.h"
#include "core/join.h"
#include "core/log.h"
#include "graph/text.h"
#include "kernel/fusion/placement.h"

namespace fusee {
namespace {

using Space = BufferId::Space;

/// Equal for parts that compile to the same program.
std::string key_of(const Graph& graph, const Freezing& freezing, int number) {
  std::string key = to_text(graph);
  for (const auto& node : graph.nodes) key += (node->origin ? *node->origin : "") + '\n';
  for (const auto* inputs : {&freezing.inputs, &freezing.non_parameters, &freezing.kept_exact})
    key += join(*inputs, [](size_t input) { return std::to_string(input); }) + '\n';
  return freezing.calibrated.empty() ? key : key + std::to_string(number);
}

void for_each_temporary(ModuleStep& step, FunctionRef<void(int&)> visit) {
  if (auto* call = std::get_if<CallStep>(&step))
    for (auto* buffers : {&call->inputs, &call->outputs})
      for (BufferId& buffer : *buffers)
        if (buffer.space == Space::temporary) visit(buffer.index);
  if (auto* loop = std::get_if<LoopStep>(&step)) {
    for (auto* all_rows : {&loop->elements, &loop->stacks})
      for (LoopStep::Rows& rows : *all_rows) visit(rows.whole), visit(rows.row);
    for (LoopStep::Carry& carry : loop->carries) visit(carry.current), visit(carry.next);
  }
}

/// Gives one number to temporaries that are never alive together. All that a loop names lives as long as the loop.
void share_temporaries(Module& module) {
  std::vector<size_t> last_use(module.temporary_count);
  size_t reach = 0;
  for (size_t position = 0; position < module.steps.size(); ++position) {
    const auto* loop = std::get_if<LoopStep>(&module.steps[position]);
    reach = std::max(reach, position + (loop != nullptr ? loop->body_steps : 0));
    for_each_temporary(module.steps[position], [&](int temporary) { last_use[temporary] = reach; });
  }
  std::vector<int> numbers(module.temporary_count, -1);
  std::multimap<size_t, int> by_last_use;
  module.temporary_count = 0;
  for (size_t position = 0; position < module.steps.size(); ++position)
    for_each_temporary(module.steps[position], [&](int& temporary) {
      if (numbers[temporary] < 0) {
        const bool reuses = !by_last_use.empty() && by_last_use.begin()->first < position;
        numbers[temporary] = reuses ? by_last_use.extract(by_last_use.begin()).mapped() : module.temporary_count++;
        by_last_use.emplace(last_use[temporary], numbers[temporary]);
      }
      temporary = numbers[temporary];
    });
}

/// Makes the program that holds a module, whose inputs, outputs and packed weights are those of all its parts.
class Linker {
 public:
  Linker(const Graph& graph, int given_sizes)
      : program_{.size_count = given_sizes, .guards = graph.guards, .linked_kernels = graph.linked_kernels} {
    for (const Node* input : graph.inputs())
      program_.inputs.push_back({input->type, input->strides(),
                                 kernel::span_of(input->sizes(), input->strides()) * byte_size(input->type.dtype)});
    is_read_.resize(program_.inputs.size());
    for (const Node* output : graph.outputs)
      program_.outputs.push_back(
          {{Space::output, static_cast<int>(program_.outputs.size())}, output->type, output->strides()});
  }

  void add(CallStep& step, const Program& part) {
    program_.device = part.device;
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      if (step.inputs[i].space != Space::input) continue;
      program_.inputs[step.inputs[i].index].is_written |= part.inputs[i].is_written;
      if (part.inputs[i].bytes != 0) is_read_[step.inputs[i].index] = true;
    }
    for (Packing packing : part.packings) {
      for (size_t& source : packing.sources) source = step.inputs[source].index;
      program_.packings.push_back(std::move(packing));
    }
    for (WeightNote note : part.weight_notes) {
      note.input = step.inputs[note.input].index;
      const auto is_same = [&](const WeightNote& it) { return it.input == note.input && it.format == note.format; };
      if (std::ranges::none_of(program_.weight_notes, is_same)) program_.weight_notes.push_back(std::move(note));
    }
    while (step.inputs.size() < part.inputs.size()) {
      program_.inputs.push_back(part.inputs[step.inputs.size()]);
      step.inputs.push_back({Space::input, static_cast<int>(program_.inputs.size()) - 1});
    }
  }

  Program finish(Module module) {
    for (const Packing& packing : program_.packings)
      for (const size_t source : packing.sources)
        if (!is_read_[source]) program_.inputs[source] = {{program_.inputs[source].type.dtype, {0}}, {1}};
    for (Program& part : module.parts) {
      part.packings.clear();
      part.weight_notes.clear();
    }
    program_.module = std::make_shared<const Module>(std::move(module));
    return std::move(program_);
  }

 private:
  Program program_;
  std::vector<bool> is_read_;
};

}  // namespace

CompileOptions options_for(const CallStep& step, CompileOptions options) {
  options.passes.may_read_numbers = options.passes.skips_padding = false;
  const Freezing whole = options.passes.freezing;
  Freezing& own = options.passes.freezing = {.format = whole.format, .spends_spare_bits = whole.spends_spare_bits};
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    if (step.inputs[i].space != Space::input) continue;
    const size_t input = step.inputs[i].index;
    for (const auto list : {&Freezing::inputs, &Freezing::non_parameters, &Freezing::kept_exact})
      if (std::ranges::count(whole.*list, input) > 0) (own.*list).push_back(i);
    if (whole.calibrated.contains(input)) own.calibrated[i] = whole.calibrated.at(input);
  }
  return options;
}

Program compile_module(const Graph& graph, const CompileOptions& options, std::vector<PackedBatch> batches) {
  auto [module, graphs, given_sizes] = split_module(graph);
  module.packed_batches = std::move(batches);
  share_temporaries(module);
  Linker linker(graph, given_sizes);
  std::unordered_map<std::string, int> numbers;
  for (ModuleStep& any : module.steps) {
    auto* step = std::get_if<CallStep>(&any);
    if (step == nullptr) continue;
    Graph& part = graphs[step->part];
    const CompileOptions own = options_for(*step, options);
    const auto [entry, is_new] = numbers.try_emplace(key_of(part, own.passes.freezing, step->part), numbers.size());
    if (is_new) module.parts.push_back(compile(std::move(part), own));
    linker.add(*step, module.parts[step->part = entry->second]);
  }
  log_line(fmt::format("a module of {} steps, with {} parts", module.steps.size(), module.parts.size()));
  return linker.finish(std::move(module));
}

}  // namespace fusee
