#include "dispatch/possible_view.h"

#include "dispatch/control_flow.h"
#include "dispatch/control_flow_state.h"
#include "dispatch/trace.h"

namespace fusee {
namespace {

Sym distance(const Sym& a, const Sym& b) { return max(a - b, b - a); }
Sym product_from(const Shape& sizes, size_t first) {
  return product(Shape(sizes.begin() + static_cast<ptrdiff_t>(first), sizes.end()));
}

/// `shared` if the margin is not negative, and otherwise `own`.
Node* choose(const Sym& margin, Node* shared, Node* own) {
  Graph& graph = traced_graph();
  shared = graph.reshape(shared, own->sizes());
  if (is_known_at_most(0, margin)) return shared;
  Node* flag = graph.add(Prim::full, {}, {DType::i64, own->sizes(), max(margin + 1, 0)});
  return graph.add(Prim::where, {graph.add(Prim::cast, {flag}, {DType::boolean}), shared, own});
}

void spread(const std::shared_ptr<Storage>& written, const PossibleView* from, std::vector<PossibleView>& views) {
  for (PossibleView& view : views) {
    const bool is_to_copy = view.operand.storage == written;
    if (&view == from || !(is_to_copy || view.copy == written)) continue;
    const auto [is_view, has_traced_strides] = view.answers();
    if (is_known_at_most(is_view, -1)) continue;
    if (view.relies_on_strides)
      assert_that(max(-is_view - 1, has_traced_strides),
                  "it cannot tell for these sizes which tensors a write reaches; clone() the result of reshape");
    Alias copy{view.copy};
    Alias& target = is_to_copy ? copy : view.operand;
    // Writing an input, or through a view that repeats elements, would burden the calls that need no write.
    const bool is_costly = !is_to_copy && (target.storage->contents->op == Prim::input || !target.is_invertible());
    if (is_costly && !is_at_most(0, is_view)) continue;
    target.write(choose(is_view, (is_to_copy ? view.operand : copy).read(), target.read()));
    spread(target.storage, &view, views);
  }
}

}  // namespace

StrideAnswers answers_for_layout(const Shape& sizes, const Shape& strides, const Shape& wanted) {
  Sym mismatch;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    mismatch = max(mismatch, min(sizes[dim] - 1, distance(strides[dim], wanted[dim])));
  return {-mismatch, 0};
}

/// A view is impossible if one new dimension spans a gap between two neighbours, passing over dimensions of size 1.
StrideAnswers answers_for_reshape(const Shape& sizes, const Shape& strides, const Shape& new_sizes) {
  Sym spans_gap;
  for (size_t inner = 1; inner < sizes.size(); ++inner) {
    // Each is positive if it holds, so `min` is "and".
    Sym is_spanned = sizes[inner] - 1;
    for (size_t dim = 1; dim < new_sizes.size(); ++dim)
      is_spanned = min(is_spanned, distance(product_from(sizes, inner), product_from(new_sizes, dim)));
    for (size_t outer = inner; outer-- > 0;) {
      const Sym has_gap = min(sizes[outer] - 1, distance(strides[outer], strides[inner] * sizes[inner]));
      spans_gap = max(spans_gap, min(is_spanned, has_gap));
      is_spanned = min(is_spanned, 2 - sizes[outer]);
    }
  }
  return {-spans_gap, answers_for_layout(sizes, strides, contiguous_strides(sizes)).is_view};
}

void rely_on_strides(const Tensor& operand) {
  for (PossibleView& view : traced_control_flow()->possible_views())
    view.relies_on_strides |= view.copy == operand.alias->storage;
}

void note_possible_view(const Tensor& operand, const Tensor& copy, std::function<StrideAnswers()> answers) {
  traced_control_flow()->possible_views().push_back({*operand.alias, copy.alias->storage, std::move(answers)});
}

void spread_write(const std::shared_ptr<Storage>& written) {
  if (ControlFlow* flow = traced_control_flow()) spread(written, nullptr, flow->possible_views());
}

}  // namespace fusee
