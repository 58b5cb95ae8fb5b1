#include "dispatch/trace.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "dispatch/control_flow.h"
#include "dispatch/control_flow_state.h"

namespace fusee {
namespace {

thread_local const TraceScope* innermost = nullptr;

void record(const Guard& guard) {
  if (innermost == nullptr) return;
  if (depends_on_data(guard.value)) {
    for (const Sym& margin : {guard.value, guard.is_equality ? -guard.value : guard.value})
      if (!is_known_at_most(0, margin)) traced_control_flow()->add_check(margin, "");
    return;
  }
  std::vector<Guard>& guards = traced_graph().guards;
  if (std::ranges::find(guards, guard) == guards.end()) guards.push_back(guard);
}

bool refuse(Shape margins) {
  if (ControlFlow* flow = traced_control_flow()) flow->note_refusal(std::move(margins));
  return false;
}

}  // namespace

TraceScope::TraceScope(Graph& graph, DType default_float, bool follows_cuda, ControlFlow* control_flow)
    : graph_(graph),
      default_float_(default_float),
      follows_cuda_(follows_cuda),
      control_flow_(control_flow),
      outer_(std::exchange(innermost, this)),
      keys_({.included = {Key::trace}}) {}

TraceScope::~TraceScope() { innermost = outer_; }

Graph& traced_graph() {
  require(innermost != nullptr, "a traced tensor was used outside its trace");
  return innermost->graph_;
}

DType default_float() { return innermost == nullptr ? DType::f32 : innermost->default_float_; }

bool follows_cuda() { return innermost != nullptr && innermost->follows_cuda_; }

ControlFlow* traced_control_flow() { return innermost == nullptr ? nullptr : innermost->control_flow_; }

Node* node_of(const Tensor& tensor) {
  if (tensor.node != nullptr) return tensor.node;
  return traced_graph().add(Prim::constant, {}, {tensor.dtype(), tensor.sizes(), tensor.bytes()});
}

bool assume_at_most(const Sym& a, const Sym& b) {
  if (a.hint() > b.hint()) return refuse({b - a});
  if (!proves_at_most(a, b)) record({b - a});
  return true;
}

bool assume_equal(const Sym& a, const Sym& b) {
  if (a == b) return true;
  if (a.hint() != b.hint()) return refuse({b - a, a - b});
  record({a - b, true});
  return true;
}

bool is_at_most(const Sym& a, const Sym& b) { return assume_at_most(a, b) || !assume_at_most(b + 1, a); }

bool is_equal(const Sym& a, const Sym& b) {
  if (assume_equal(a, b)) return true;
  // A number from data may well turn out on the other side, and recording again is dearer for those.
  if (depends_on_data(a - b)) return !assume_at_most(1, max(a - b, b - a));
  return !(assume_at_most(a + 1, b) || assume_at_most(b + 1, a));
}

int64_t specialize(const Sym& value) {
  require<Unsupported>(!depends_on_data(value), "it needs a fixed number, but gets one that depends on data");
  assume_equal(value, value.hint());
  return value.hint();
}

}  // namespace fusee
