#pragma once

#include "compile/gpu/matmul_forms.h"
#include "compile/steps.h"
#include "graph/target.h"
#include "kernel/fusion/group.h"

namespace fusee {

enum class MatmulKind : uint8_t { generated, cublaslt, cutlass };

/// Decides which of a graph's matmuls a library computes, and adds the steps for those.
class LibraryMatmuls {
 public:
  /// Libraries exist only for CUDA. There, FUSEE_MATMUL forces a kind wherever that kind applies.
  LibraryMatmuls(const GpuLimits& gpu, bool is_cuda, bool allows_tf32);

  /// The nodes that must be stored, so that each library's group holds only what the library can do.
  std::unordered_set<const Node*> required(const Graph& graph) const;

  /// Adds the step for a group, given its `buffers_for`. False if the group is left to generated code.
  bool add_step(const kernel::Group& group, const std::vector<BufferId>& buffers, StepPlanner& planner) const;

 private:
  bool has_library_for(DType dtype) const;
  bool has_cutlass_for(const MatmulStep& step) const;
  MatmulKind kind_for(const MatmulStep& step) const;
  MatmulKind pick_kind(const MatmulStep& step, const Knobs& knobs) const;

  GpuLimits gpu_;
  std::optional<MatmulKind> forced_;
  bool allows_tf32_;
};

}  // namespace fusee
