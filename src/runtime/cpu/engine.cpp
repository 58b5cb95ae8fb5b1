#include "runtime/cpu/engine.h"

#include "core/interrupts.h"
#include "core/log.h"
#include "runtime/block_pool.h"
#include "runtime/call_outs.h"
#include "runtime/captures.h"
#include "runtime/cpu/loader.h"
#include "runtime/places.h"
#include "runtime/workspace_pool.h"

namespace fusee {
namespace {

constexpr size_t cache_line = 64;
std::atomic<double>& kernel_launches = counter("kernel_launches");

struct CpuPlan {
  CpuPlan(std::span<const int64_t> sizes, const Program& program, const Pages& code) : launches(program.steps.size()) {
    const Places places(program);
    for (const Step& step : program.steps)
      if (const auto* kernel = std::get_if<KernelStep>(&step))
        for (BufferId buffer : kernel->buffers) argument_places.push_back(places.of(buffer));
    arguments.resize(argument_places.size());
    resize(sizes, program, code);
  }

  bool resize(std::span<const int64_t> sizes, const Program& program, const Pages& code) {
    slots = slot_offsets(program, sizes, cache_line);
    choices.assign(launches.size(), {});
    repeated_choice = {};
    void* const* buffers = arguments.data();
    for (size_t position = 0; position < launches.size(); ++position) {
      const auto* step = std::get_if<KernelStep>(&program.steps[position]);
      if (step == nullptr) continue;
      std::byte* entry = code.data() + program.code.functions[step->function].offset;
      launches[position] = {reinterpret_cast<KernelFunction>(entry), buffers,
                            std::max<int64_t>(step->tasks.evaluate(sizes), 0)};
      buffers += step->buffers.size();
      scratch_bytes = std::max(scratch_bytes, padded(step->scratch_bytes.evaluate(sizes), cache_line));
    }
    return true;
  }

  void bind(const std::vector<void*>& addresses) {
    if (addresses == bound) return;
    bound = addresses;
    for (size_t i = 0; i < arguments.size(); ++i) arguments[i] = addresses[argument_places[i]];
  }

  std::vector<size_t> slots;
  size_t scratch_bytes = cache_line;
  /// One for each step; that of a call-out has no function.
  std::vector<Launch> launches;
  /// For each run of kernels between call-outs, at the position of its first.
  std::vector<TeamChoice> choices;
  std::vector<size_t> argument_places;
  std::vector<void*> arguments;
  std::vector<void*> bound;
  /// For a call with several runs: the launches of them all, and their arguments.
  std::vector<Launch> repeated;
  std::vector<void*> repeated_arguments;
  TeamChoice repeated_choice;
};

/// What one running call has to itself.
struct CpuWorkspace {
  Captures<CpuPlan> captures;
  std::vector<void*> addresses;
  Pages small_arena;
};

class CpuEngine final : public Engine {
 public:
  CpuEngine(const Program& program, bool capture)
      : program_(program), places_(program), code_(load_code(program.code)), capture_(capture) {}

  void run(const Call& call) override {
    std::unique_ptr<CpuWorkspace> workspace = idle_.take();
    if (!workspace) workspace = new_workspace();
    CpuPlan& plan = workspace->captures.plan_for(call, program_, code_);
    const size_t needed = plan.slots.back() + plan.scratch_bytes * call.team.threads;
    const BlockPool::Lease arena = arenas_.lease(needed, workspace->small_arena);

    std::vector<void*>& addresses = workspace->addresses;
    for (int slot = 0; slot < program_.slot_count; ++slot)
      addresses[places_.first_slot + slot] = arena.data() + plan.slots[slot];
    const Scratch scratch{arena.data() + plan.slots.back(), plan.scratch_bytes};
    if (call.runs > 1) {
      run_repeatedly(plan, addresses, scratch, call);
    } else {
      set_addresses(addresses, call, 0);
      plan.bind(addresses);
      run_steps(plan, scratch, call);
    }
    idle_.give_back(std::move(workspace));
  }

 private:
  std::unique_ptr<CpuWorkspace> new_workspace() const {
    std::vector<void*> addresses(places_.count);
    for (size_t i = 0; i < program_.constants.size(); ++i)
      addresses[places_.first_constant + i] = const_cast<std::byte*>(program_.constants[i].data());
    return std::make_unique<CpuWorkspace>(Captures<CpuPlan>(capture_), std::move(addresses));
  }

  void set_addresses(std::vector<void*>& addresses, const Call& call, int64_t run) const {
    const size_t inputs = program_.inputs.size();
    const size_t outputs = program_.outputs.size();
    std::ranges::copy(call.inputs.subspan(run * inputs, inputs), addresses.data());
    std::ranges::copy(call.outputs.subspan(run * outputs, outputs), addresses.data() + places_.first_output);
  }

  void run_repeatedly(CpuPlan& plan, std::vector<void*>& addresses, Scratch scratch, const Call& call) const {
    plan.repeated.clear();
    plan.repeated_arguments.resize(call.runs * plan.arguments.size());
    void** arguments = plan.repeated_arguments.data();
    for (int64_t run = 0; run < call.runs; ++run) {
      set_addresses(addresses, call, run);
      for (const Launch& launch : plan.launches)
        plan.repeated.push_back({launch.function, arguments + (launch.buffers - plan.arguments.data()), launch.tasks});
      for (const size_t place : plan.argument_places) *arguments++ = addresses[place];
    }
    kernel_launches += static_cast<double>(plan.repeated.size());
    if (const auto fault =
            run_launches(plan.repeated, call.sizes.data(), scratch, call.team, {}, &plan.repeated_choice, call.runs))
      raise(std::get<KernelStep>(program_.steps[fault->launch % plan.launches.size()]).faults.at(fault->fault));
  }

  void run_steps(CpuPlan& plan, Scratch scratch, const Call& call) const {
    const std::span<const Launch> launches = plan.launches;
    CallOuts call_outs(call);
    for (size_t position = 0; position < launches.size();) {
      if (const auto* step = std::get_if<CallOutStep>(&program_.steps[position])) {
        Stopwatch watch;
        call_outs.run(describe(*step, call.sizes, [&](BufferId buffer) { return plan.bound[places_.of(buffer)]; }));
        if (!call.step_seconds.empty()) call.step_seconds[position] = watch.lap();
        poll_interrupts();
        ++position;
        continue;
      }
      const size_t first = position;
      while (position < launches.size() && launches[position].function != nullptr) ++position;
      kernel_launches += static_cast<double>(position - first);
      const std::span<double> seconds = call.step_seconds.subspan(call.step_seconds.empty() ? 0 : first);
      const std::span<const Launch> run = launches.subspan(first, position - first);
      if (const auto fault =
              call.task_profile != nullptr
                  ? profile_launches(run, call.sizes.data(), scratch, *call.task_profile)
                  : run_launches(run, call.sizes.data(), scratch, call.team, seconds, &plan.choices[first]))
        raise(std::get<KernelStep>(program_.steps[first + fault->launch]).faults.at(fault->fault));
    }
  }

  const Program& program_;
  Places places_;
  Pages code_;
  bool capture_;
  WorkspacePool<CpuWorkspace> idle_;
  BlockPool arenas_;
};

}  // namespace

std::unique_ptr<Engine> load_on_cpu(const Program& program, const LoadOptions& options) {
  return std::make_unique<CpuEngine>(program, options.capture);
}

}  // namespace fusee
