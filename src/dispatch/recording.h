#pragma once

#include "dispatch/control_flow_state.h"
#include "dispatch/registry.h"
#include "dispatch/trace.h"
#include "graph/collective.h"

namespace fusee {

/// A tensor's type, and how it lies in the host's memory.
struct StridedType {
  Type type;
  Shape strides;
};

/// A tensor that the host will see, and the strides that it has in eager.
struct StridedTensor {
  Tensor tensor;
  Shape strides;
};

/// Builds the graph of a program whose tensors may be viewed and written, one operator call at a time.
class Recording {
 public:
  explicit Recording(DType default_float = DType::f32, Guesses guesses = {})
      : default_float_(default_float), control_flow_(graph_, std::move(guesses)) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  /// Names the operator and the user's line for what is recorded next.
  void set_origin(std::string origin);
  /// Says whether eager would run the next calls on CUDA.
  void follow_cuda(bool follows) { follows_cuda_ = follows; }

  /// What has been recorded so far.
  Graph& graph() { return graph_; }
  /// Lets this thread call operators and `control_flow.h` directly, for as long as the result lives.
  TraceScope trace() { return TraceScope(graph_, default_float_, follows_cuda_, &control_flow_); }
  const ControlFlow& control_flow() const { return control_flow_; }

  /// A size that the caller passes. `lowest` is checked at each call.
  Sym add_size(std::optional<int64_t> lowest, int64_t hint);
  /// Guards `a <= b`, and returns false if the example itself breaks that.
  bool assume_at_most(const Sym& a, const Sym& b);
  Tensor add_input(const StridedType& input);
  Tensor add_constant(const Tensor& host);

  Value call(const Operator& op, Stack positional, Keywords keywords = {});
  void write(const Tensor& target, const Tensor& value);
  /// For a view such as `x[:, 0]`, if no other output shows its storage: puts zeros in the rest of that, so that the
  /// products behind those rows are dead.
  void clear_around(const Tensor& view, const Tensor& root);
  /// Has the host run the operator that it knows by `id`, and returns the results.
  Tensors call_out(int id, const std::string& name, const std::vector<StridedTensor>& operands, const Shape& integers,
                   const std::vector<StridedType>& results);
  /// Before a splitting operator: writes the inputs back. `tensors` has one in each storage that is still in use.
  void write_back(const Tensors& tensors, const Tensors& written_by_host);
  /// Makes the last call-out a part of its own.
  void cut_around_call_out();
  /// What the ranks of a group make of `value` together.
  Tensor collective(const Tensor& value, const Collective& collective);

  /// Whether an input has been written, by its position among the inputs.
  bool is_written(size_t input) const;
  /// Whether it has been written since `write_back`.
  bool has_pending_writes(size_t input) const;
  /// Whether an input's elements all have addresses of their own, as writing it needs. A yes is guarded.
  bool has_distinct_elements(size_t input);

  /// Stores the outputs, writes the inputs back, and gives up the graph.
  Graph finish(const std::vector<StridedTensor>& outputs);

 private:
  struct Input {
    Node* node;
    Tensor tensor;
    /// What its memory holds: `node`, or the last update of it.
    Node* version = node;
  };

  Graph graph_;
  DType default_float_;
  bool follows_cuda_ = false;
  ControlFlow control_flow_;
  std::vector<Input> inputs_;
};

}  // namespace fusee
