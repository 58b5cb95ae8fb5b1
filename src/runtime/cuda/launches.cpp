#include "runtime/cuda/launches.h"

#include <utility>

namespace fusee::cuda {

LaunchChain::LaunchChain(std::span<BoundLaunch> launches, const Program& program, std::span<const Function> functions)
    : launches_(launches) {
  for (BoundLaunch& launch : launches) {
    const DeviceFunction& code = program.device_functions[launch.step->function];
    Kernel kernel{functions[launch.step->function],
                  {{static_cast<unsigned>(launch.blocks), 1, 1},
                   {static_cast<unsigned>(code.threads), 1, 1},
                   static_cast<unsigned>(code.shared_bytes)},
                  code.starts_early && !kernels_.empty()};
    for (uint64_t& argument : launch.arguments) kernel.arguments.push_back(&argument);
    kernels_.push_back(std::move(kernel));
  }
}

void LaunchChain::follow_blocks() {
  for (size_t i = 0; i < kernels_.size(); ++i)
    kernels_[i].geometry.blocks[0] = static_cast<unsigned>(launches_[i].blocks);
}

void LaunchChain::launch(Stream stream, Timeline* timeline) const {
  LaunchAttribute early{launch_early, {1}};
  for (size_t i = 0; i < kernels_.size(); ++i) {
    const Kernel& kernel = kernels_[i];
    const LaunchConfig config{kernel.geometry, stream, &early, kernel.starts_early && timeline == nullptr ? 1U : 0U};
    driver().launch(&config, kernel.function, kernel.description().arguments, nullptr);
    if (timeline != nullptr) timeline->mark(launches_[i].position);
  }
}

void LaunchChain::replay(Stream stream) {
  // Patching and launching a graph costs about as much as launching two kernels.
  if (kernels_.size() <= 2) return launch(stream);
  if (!instance_) build_graph();
  for (size_t i = 0; i < kernels_.size(); ++i) {
    if (!launches_[i].is_stale) continue;
    // This leaves alone the replays that are already queued.
    const KernelNode description = kernels_[i].description();
    driver().patch_kernel_node(instance_.get(), kernels_[i].node, &description);
    launches_[i].is_stale = false;
  }
  driver().launch_graph(instance_.get(), stream);
}

void LaunchChain::build_graph() {
  Graph graph = nullptr;
  driver().create_graph(&graph, 0);
  graph_.reset(graph);
  GraphNode previous = nullptr;
  for (Kernel& kernel : kernels_) {
    const KernelNode description = kernel.description();
    const bool is_early = kernel.starts_early && driver().add_edges.unchecked != nullptr;
    const bool waits = previous != nullptr && !is_early;
    driver().add_kernel_node(&kernel.node, graph, waits ? &previous : nullptr, waits ? 1 : 0, &description);
    const Edge edge{.from_port = port_programmatic, .type = edge_programmatic};
    if (is_early) driver().add_edges(graph, &previous, &kernel.node, &edge, 1);
    previous = kernel.node;
  }
  GraphExec instance = nullptr;
  driver().instantiate_graph(&instance, graph, 0);
  instance_.reset(instance);
  for (BoundLaunch& launch : launches_) launch.is_stale = false;
}

}  // namespace fusee::cuda
