#include "compile/gpu/steps.h"

#include <algorithm>
#include <map>

#include "compile/gpu/library_matmuls.h"
#include "compile/gpu/merge_launches.h"
#include "compile/steps.h"
#include "core/counters.h"
#include "kernel/fusion/fusion.h"
#include "kernel/gpu/side_by_side.h"
#include "kernel/gpu/templates.h"

namespace fusee {
namespace {

using kernel::simt::Kernel;
using kernel::simt::Kernels;

using Work = StepPlanner::Work;

/// A kernel and its buffers.
struct Launch {
  const Kernel* kernel = nullptr;
  std::vector<BufferId> buffers;
};

double products_in(const kernel::Group& group) {
  if (group.anchor == nullptr || group.anchor->op != Prim::matmul) return 0;
  return static_cast<double>((product(group.anchor->sizes()) * group.anchor->operands[0]->sizes().back()).hint());
}

class LaunchPlanner {
 public:
  LaunchPlanner(const Graph& graph, const Target& target, bool may_use_cuda_libraries, const Planning& planning)
      : target_(target),
        libraries_(*target.gpu, may_use_cuda_libraries, planning.allows_tf32),
        planner_(graph, kernel::choose_stored(graph, target, libraries_.required(graph)), planning),
        program_(planner_.program) {}

  GpuSteps plan() {
    planner_.plan([&](Work work) { add_work(std::move(work)); });
    note_other_steps();
    std::vector<Step> other_steps = std::exchange(program_.steps, {});
    auto next_other = other_steps.begin();
    for (const std::vector<size_t>& set : independent_sets(jobs_)) {
      if (work_.contains(set[0])) {
        add_launches(set);
      } else {
        program_.steps.push_back(std::move(*next_other++));
      }
    }
    return {std::move(program_), std::move(launched_)};
  }

 private:
  /// Call-outs and libraries' steps are already in the program. They get jobs too, which keep their places.
  void note_other_steps() { jobs_.resize(work_.size() + program_.steps.size()); }

  void add_work(Work work) {
    note_other_steps();
    const Node& node = *work.node;
    kernel::Group& group = work.group;
    if (libraries_.add_step(group, work.buffers, planner_)) return;
    const std::vector<Node*> inputs = group.graph.inputs();
    for (size_t i = 0; i < inputs.size(); ++i)
      if (planner_.is_settled(group.sources[i])) group.settled.insert(inputs[i]);

    LaunchJob job{
        .reads = work.buffers,
        .writes = work.written,
        .is_ready_at_once = group.anchor == nullptr && !group.is_fused && group.settled.size() == inputs.size(),
        .bytes = product(node.sizes()).hint() * byte_size(node.type.dtype)};
    // OpenCL's compilers do badly with barriers under branches.
    if (target_.gpu->has_warps)
      job.kind = static_cast<int>(group.is_fused            ? Prim::rms_norm
                                  : group.anchor != nullptr ? group.anchor->op
                                                            : Prim::copy);
    work_.emplace(jobs_.size(), std::move(work));
    jobs_.push_back(std::move(job));
  }

  /// `share` is how much of the device it can count on.
  const Kernels& kernels_for(const Work& work, double share) {
    const kernel::Group& group = work.group;
    Target target = target_;
    target.gpu->processors = std::max(static_cast<int>(share * target.gpu->processors + 0.01), 1);
    std::string key = work.text + std::to_string(target.gpu->processors) + (group.knobs.has_site() ? 't' : '-');
    for (const Node* input : group.graph.inputs()) key += group.settled.contains(input) ? 's' : '-';
    if (const auto found = generated_.find(key); found != generated_.end()) return found->second;
    Kernels& kernels = generated_[key];
    with_origin(*work.node, [&] { kernels = kernel::simt::generate(group, target); });
    for (const Kernel& kernel : kernels)
      for (const Guard& guard : kernel.guards)
        if (std::ranges::count(program_.guards, guard) == 0) program_.guards.push_back(guard);
    return kernels;
  }

  std::vector<Launch> launches_of(const Work& work, double share) {
    const Kernels& kernels = kernels_for(work, share);
    Sym scratch_bytes = 0;
    for (const Kernel& kernel : kernels) scratch_bytes = max(scratch_bytes, kernel.scratch_bytes);
    const BufferId scratch = scratch_bytes == 0 ? BufferId{} : planner_.add_temporary(scratch_bytes);
    const BufferId fault{BufferId::Space::fault, static_cast<int>(program_.faults.size())};
    if (kernel::may_fault(*work.node)) program_.faults.push_back(fault_of(*work.node));

    std::vector<Launch> launches;
    for (const Kernel& kernel : kernels) {
      Launch& launch = launches.emplace_back(Launch{&kernel});
      for (int buffer : kernel.buffers)
        launch.buffers.push_back(buffer == Kernel::scratch ? scratch
                                 : buffer == Kernel::fault ? fault
                                                           : work.buffers[buffer]);
    }
    return launches;
  }

  void add_launches(const std::vector<size_t>& set) {
    double products = 0;
    for (size_t job : set) products += products_in(work_.at(job).group);
    std::vector<Launch> pending;
    for (size_t job : set) {
      Work& work = work_.at(job);
      // Alone, the kernel would have the whole device.
      if (set.size() > 1) work.group.knobs.withdraw();
      std::vector<Launch> launches = launches_of(work, products == 0 ? 1 : products_in(work.group) / products);
      if (launches.empty()) continue;
      pending.push_back(std::move(launches.back()));
      launches.pop_back();
      for (const Launch& earlier : launches) add_step({earlier});
    }
    while (!pending.empty()) {
      const Kernel& first = *pending[0].kernel;
      const auto others = std::ranges::stable_partition(
          pending, [&](const Launch& launch) { return can_share_launch(*launch.kernel, first); });
      add_step({pending.begin(), others.begin()});
      pending.erase(pending.begin(), others.begin());
    }
  }

  void add_step(const std::vector<Launch>& launches) {
    static std::atomic<double>& merges = counter("rewrites.merge_launches");
    merges += static_cast<double>(launches.size() - 1);
    std::vector<kernel::simt::Repeats> parts;
    for (const Launch& launch : launches) {
      const auto found = std::ranges::find(parts, launch.kernel, &kernel::simt::Repeats::kernel);
      ++(found != parts.end() ? *found : parts.emplace_back(kernel::simt::Repeats{launch.kernel})).count;
    }
    const auto [entry, is_new] = numbers_.try_emplace(parts, static_cast<int>(launched_.size()));
    if (is_new) launched_.push_back(launches.size() == 1 ? *parts[0].kernel : side_by_side(parts));

    const Kernel& kernel = launched_[entry->second];
    LaunchStep step{.function = static_cast<int>(program_.device_functions.size()) + entry->second,
                    .integers = kernel.integers,
                    .blocks = kernel.blocks};
    for (const kernel::simt::Repeats& part : parts)
      for (const Launch& launch : launches)
        if (launch.kernel == part.kernel)
          step.buffers.insert(step.buffers.end(), launch.buffers.begin(), launch.buffers.end());
    program_.steps.emplace_back(std::move(step));
  }

  const Target& target_;
  const LibraryMatmuls libraries_;
  StepPlanner planner_;
  Program& program_;
  std::vector<LaunchJob> jobs_;
  /// By the number of its job.
  std::map<size_t, Work> work_;
  std::unordered_map<std::string, Kernels> generated_;
  std::vector<Kernel> launched_;
  std::map<std::vector<kernel::simt::Repeats>, int> numbers_;
};

}  // namespace

GpuSteps plan_gpu_steps(const Graph& graph, const Target& target, bool may_use_cuda_libraries,
                        const Planning& planning) {
  return LaunchPlanner(graph, target, may_use_cuda_libraries, planning).plan();
}

}  // namespace fusee
