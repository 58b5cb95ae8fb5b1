// torchvision's non-maximum suppression. Each iteration keeps the best box that is still undecided, and drops all that
// overlap it too much, so the work is the number of boxes times the number that are kept.

#include <cmath>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/counted.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

enum Verdict : uint8_t { undecided, kept, dropped };

/// The CPU's kernel compares in f64, which for an f32 is the same as comparing with the next f32 down.
double comparable(double threshold, DType dtype) {
  const auto nearest = static_cast<float>(threshold);
  return dtype == DType::f64 || follows_cuda() || nearest <= threshold ? threshold : std::nextafter(nearest, -INFINITY);
}

/// `corners` is [4, boxes]: the left, top, right and bottom sides.
Tensor intersection_over_union(const Tensor& corners, const Tensor& box) {
  const auto side = [](const Tensor& of, int which) { return squeeze(slice(of, 0, which, 1), {0}); };
  const auto area = [&](const Tensor& of) { return (side(of, 2) - side(of, 0)) * (side(of, 3) - side(of, 1)); };
  const auto overlap = [&](int axis) {
    return maximum(
        minimum(side(box, axis + 2), side(corners, axis + 2)) - maximum(side(box, axis), side(corners, axis)), 0);
  };
  const Tensor shared = overlap(0) * overlap(1);
  return shared / (area(box) + area(corners) - shared);
}

/// torchvision's fake kernel promises at least two boxes, and so PyTorch asserts that.
Tensor with_any_length(const Tensor& positions) {
  waive_assertion(positions.size(0) - 2);
  return positions;
}

Tensor suppress(const Tensor& boxes, const Tensor& scores, double threshold) {
  require(boxes.rank() == 2 && assume_equal(boxes.size(1), 4), "nms needs boxes of the shape [n, 4]");
  require(scores.rank() == 1 && assume_equal(scores.size(0), boxes.size(0)), "nms needs one score for each box");
  require<Unsupported>(is_float(boxes.dtype()), "nms has a kernel only for floats");
  const Sym& count = boxes.size(0);
  if (count == 0) return with_any_length(full({DType::i64, {read_number(full({DType::i64}, 0), {2, 0})}}, 0));
  const Tensor order = operators().at("aten::argsort").call(reshape(scores, {count}), 0, true);
  const Tensor corners = take(transpose(widen(reshape(boxes, {count, 4})), 0, 1), 1, order);

  const auto has_undecided = [&](const Tensors& state) { return read_number(less(state[1], count), {1, 0}) - 1; };
  const auto decide = [&](const Tensors& state) {
    const Tensor& verdicts = state[0];
    const Tensor& best = state[1];
    const Tensor overlaps =
        less(comparable(threshold, corners.dtype()), intersection_over_union(corners, take(corners, 1, best)));
    const Tensor next = where(equal(iota(count), best), int{kept},
                              where(overlaps & equal(verdicts, int{undecided}), int{dropped}, verdicts));
    // The body runs only if there is a box, but the reduction cannot know that.
    const Tensor candidates = where(equal(next, int{undecided}), iota(count), count);
    return Tensors{next, reduce(concat({candidates, full({DType::i64, {1}}, count)}, 0), {0}, "min")};
  };
  const Tensors start{full({DType::i32, {count}}, int{undecided}), full({DType::i64, {1}}, 0)};
  const Tensor verdicts = loop_while(start, has_undecided, decide)[0];
  return with_any_length(take(order, 0, nonzero_positions(equal(verdicts, int{kept}))));
}

}  // namespace

void define_suppression(Registry& ops) {
  ops.composite("torchvision::nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", suppress);
}

}  // namespace fusee
