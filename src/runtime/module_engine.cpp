#include "runtime/module_engine.h"

#include <algorithm>
#include <deque>
#include <map>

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

size_t count_call_outs(const Program& part, Phase phase) {
  return std::ranges::count_if(part.steps, [&](const Step& step) {
    const auto* call_out = std::get_if<CallOutStep>(&step);
    return call_out != nullptr && call_out->phase == phase;
  });
}

class ModuleEngine final : public Engine {
 public:
  ModuleEngine(const Program& program, const LoadOptions& options)
      : module_(*program.module), runner_(program, options, options.device == nullptr), first_steps_{0} {
    for (const Program& part : module_.parts) first_steps_.push_back(first_steps_.back() + part.steps.size());
    std::map<std::tuple<int, std::vector<size_t>, std::vector<size_t>>, std::shared_ptr<Engine>> shared;
    int transfers = 0;
    for (const ModuleStep& any : module_.steps) {
      const auto* step = std::get_if<CallStep>(&any);
      if (step == nullptr) continue;
      const Program& part = module_.parts[step->part];
      LoadOptions& own = options_.emplace_back(options_for(*step, part, options));
      own.capture &= count_call_outs(part, Phase::whole) < part.steps.size();
      // Steps share an engine and its arena, unless that keeps their weights on its device.
      std::shared_ptr<Engine>& engine = shared[{step->part, own.host_inputs, own.host_outputs}];
      if (!engine || !own.frozen.empty())
        engine = options.device == nullptr ? load_on_cpu(part, own) : options.device->load(part, own);
      calls_.emplace(step, LoadedCall{engine, std::ssize(calls_), transfers});
      transfers += static_cast<int>(count_call_outs(part, Phase::start));
    }
  }

  void run(const Call& call) override {
    std::ranges::fill(call.step_seconds, 0);
    runner_.run(call, [&](const CallStep& step, const Call& part_call) {
      const LoadedCall& loaded = calls_.at(&step);
      if (call.step_seconds.empty() && call.capture < 0 && loaded.first_transfer == 0)
        return loaded.engine->run(part_call);
      Call own = part_call;
      // Each step has a capture of its own for each size, since it has its own weights.
      if (call.capture >= 0) own.capture = call.capture * std::ssize(calls_) + loaded.number;
      if (loaded.first_transfer > 0)
        own.call_out = [&](CallOut call_out) {
          if (call_out.phase != Phase::whole) call_out.id += loaded.first_transfer;
          call.call_out(call_out);
        };
      std::vector<double> seconds(call.step_seconds.empty() ? 0 : module_.parts[step.part].steps.size());
      own.step_seconds = seconds;
      loaded.engine->run(own);
      for (size_t i = 0; i < seconds.size(); ++i) call.step_seconds[first_steps_[step.part] + i] += seconds[i];
    });
  }

 private:
  struct LoadedCall {
    std::shared_ptr<Engine> engine;
    int64_t number = 0;
    /// A part numbers its transfers from 0, and the host those of the whole module.
    int first_transfer = 0;
  };

  const Module& module_;
  ModuleRunner runner_;
  /// For each part, where its steps begin among those of all parts.
  std::vector<size_t> first_steps_;
  std::deque<LoadOptions> options_;
  std::unordered_map<const CallStep*, LoadedCall> calls_;
};

}  // namespace

std::unique_ptr<Engine> load_module(const Program& program, const LoadOptions& options) {
  return std::make_unique<ModuleEngine>(program, options);
}

}  // namespace fusee
