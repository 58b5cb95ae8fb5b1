#include "runtime/module_engine.h"

#include <algorithm>
#include <deque>

#include "runtime/cpu/engine.h"
#include "runtime/module_runner.h"

namespace fusee {
namespace {

/// Where among `buffers` those of this space and these indices are.
std::vector<size_t> positions_in(const std::vector<BufferId>& buffers, BufferId::Space space,
                                 const std::vector<size_t>& indices) {
  std::vector<size_t> positions;
  for (size_t i = 0; i < buffers.size(); ++i)
    if (buffers[i].space == space && std::ranges::count(indices, buffers[i].index) > 0) positions.push_back(i);
  return positions;
}

LoadOptions options_for(const CallStep& step, const Program& part, LoadOptions options) {
  options.frozen = positions_in(step.inputs, BufferId::Space::input, options.frozen);
  options.host_inputs = positions_in(step.inputs, BufferId::Space::input, options.host_inputs);
  options.host_outputs = positions_in(step.outputs, BufferId::Space::output, options.host_outputs);
  if (!step.reads.empty() && part.device == DeviceKind::cuda) options.host_outputs.push_back(step.outputs.size());
  return options;
}

class ModuleEngine final : public Engine {
 public:
  ModuleEngine(const Program& program, const LoadOptions& options)
      : module_(*program.module), runner_(program, options), first_steps_{0} {
    for (const Program& part : module_.parts) first_steps_.push_back(first_steps_.back() + part.steps.size());
    // A GPU's engine holds on to the weights of its calls, so there each step has its own.
    std::vector<std::shared_ptr<Engine>> on_cpu(module_.parts.size());
    for (const ModuleStep& any : module_.steps) {
      const auto* step = std::get_if<CallStep>(&any);
      if (step == nullptr) continue;
      const Program& part = module_.parts[step->part];
      if (options.device == nullptr && !on_cpu[step->part]) on_cpu[step->part] = load_on_cpu(part, options);
      engines_[step] = options.device == nullptr
                           ? on_cpu[step->part]
                           : options.device->load(part, options_.emplace_back(options_for(*step, part, options)));
    }
  }

  void run(const Call& call) override {
    std::ranges::fill(call.step_seconds, 0);
    runner_.run(call, [&](const CallStep& step, const Call& part_call) {
      Engine& engine = *engines_.at(&step);
      if (call.step_seconds.empty()) return engine.run(part_call);
      std::vector<double> seconds(module_.parts[step.part].steps.size());
      Call timed = part_call;
      timed.step_seconds = seconds;
      engine.run(timed);
      for (size_t i = 0; i < seconds.size(); ++i) call.step_seconds[first_steps_[step.part] + i] += seconds[i];
    });
  }

 private:
  const Module& module_;
  ModuleRunner runner_;
  /// For each part, where its steps begin among those of all parts.
  std::vector<size_t> first_steps_;
  std::deque<LoadOptions> options_;
  std::unordered_map<const CallStep*, std::shared_ptr<Engine>> engines_;
};

}  // namespace

std::unique_ptr<Engine> load_module(const Program& program, const LoadOptions& options) {
  return std::make_unique<ModuleEngine>(program, options);
}

}  // namespace fusee
