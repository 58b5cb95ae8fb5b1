#pragma once

#include "dispatch/tensor.h"

namespace fusee {

class ControlFlow;

/// While it lives, this thread's calls carry the Trace key and add their nodes and guards to `graph`.
class TraceScope {
 public:
  /// `default_float` is what integers become in division and the like, as `torch.get_default_dtype` says.
  explicit TraceScope(Graph& graph, DType default_float = DType::f32, bool follows_cuda = false,
                      ControlFlow* control_flow = nullptr);
  ~TraceScope();
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;

  friend Graph& traced_graph();
  friend DType default_float();
  friend bool follows_cuda();
  friend ControlFlow* traced_control_flow();

 private:
  Graph& graph_;
  DType default_float_;
  bool follows_cuda_;
  ControlFlow* control_flow_;
  const TraceScope* outer_;
  KeyScope keys_;
};

/// Throws if this thread is not tracing.
Graph& traced_graph();
DType default_float();
/// Whether eager would run the operator on CUDA, whose kernels differ from the CPU's in a few results.
bool follows_cuda();
/// Null unless a Recording is being made.
ControlFlow* traced_control_flow();

/// The node of a traced tensor, or a new constant for a host tensor.
Node* node_of(const Tensor& tensor);

// Questions about sizes are answered from the traced example. Unless the answer can be proved, a guard keeps it true.

bool is_at_most(const Sym& a, const Sym& b);
bool is_equal(const Sym& a, const Sym& b);
/// Guards only a yes, for a caller whose other way is right for all sizes, or is to fail.
bool assume_at_most(const Sym& a, const Sym& b);
bool assume_equal(const Sym& a, const Sym& b);
int64_t specialize(const Sym& value);

}  // namespace fusee
