#pragma once

#include "runtime/block_pool.h"
#include "runtime/device.h"
#include "runtime/module.h"
#include "runtime/workspace_pool.h"

namespace fusee {

/// Follows a module's steps, and keeps its temporaries. Any number of threads may use it at once.
class ModuleRunner {
 public:
  /// Runs a step's part. The call has the part's own sizes, inputs and outputs, and its guards hold.
  using RunPart = FunctionRef<void(const CallStep& step, const Call& call)>;

  /// `program` and `options` outlive it. With `batches_iterations`, a part's call may have several `runs`.
  ModuleRunner(const Program& program, const LoadOptions& options, bool batches_iterations = false);
  ~ModuleRunner();

  void run(const Call& call, RunPart run_part);

 private:
  struct Frame;
  class Run;

  const Program& program_;
  const LoadOptions& options_;
  bool batches_iterations_;
  WorkspacePool<Frame> idle_;
  BlockPool large_memory_;
};

}  // namespace fusee
