#pragma once

#include "runtime/bound_launches.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/timeline.h"

namespace fusee::cuda {

/// Consecutive launches, ready for the driver. Each but the first starts early if its function can.
class LaunchChain {
 public:
  /// `functions` are the program's, loaded. `launches` must stay where they are.
  LaunchChain(std::span<BoundLaunch> launches, const Program& program, std::span<const Function> functions);

  /// Takes over the numbers of blocks after the launches were resized.
  void follow_blocks();

  /// With a timeline, none starts early.
  void launch(Stream stream, Timeline* timeline = nullptr) const;
  /// Does the same as one graph, which the first call builds and later ones patch where arguments have changed.
  void replay(Stream stream);

 private:
  struct Kernel {
    Function function;
    Geometry geometry;
    bool starts_early;
    /// The address of each argument.
    std::vector<void*> arguments;
    GraphNode node = nullptr;

    KernelNode description() const { return {function, geometry, const_cast<void**>(arguments.data())}; }
  };

  struct Destroy {
    void operator()(Graph graph) const { driver().destroy_graph.unchecked(graph); }
    void operator()(GraphExec graph) const { driver().destroy_graph_exec.unchecked(graph); }
  };

  void build_graph();

  std::span<BoundLaunch> launches_;
  std::vector<Kernel> kernels_;
  /// Patches name their nodes by this one.
  std::unique_ptr<OpaqueGraph, Destroy> graph_;
  std::unique_ptr<OpaqueGraphExec, Destroy> instance_;
};

}  // namespace fusee::cuda
