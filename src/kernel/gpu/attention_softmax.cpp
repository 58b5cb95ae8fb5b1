#include "kernel/gpu/attention_softmax.h"

#include <cmath>
#include <numbers>

#include "kernel/ir/math.h"

namespace fusee::kernel::simt {
namespace {

/// As a tree, so that few steps wait for each other.
Value fold_lanes(Value vector, int first, int end, Value (*combine)(Value, Value)) {
  if (end - first == 1) return extract(vector, first);
  const int middle = (first + end) / 2;
  const Value lower = fold_lanes(vector, first, middle, combine);
  return combine(lower, fold_lanes(vector, middle, end, combine));
}

}  // namespace

PartialAttention merged(std::span<const PartialAttention> parts) {
  if (parts.size() == 1) return parts[0];
  std::vector<Value> scores;
  for (const PartialAttention& part : parts) scores.push_back(part.highest);
  const Value highest = highest_lane(vector_of(scores));
  const Value weights = weights_of(vector_of(scores), highest);
  PartialAttention all{highest, parts[0].total * extract(weights, 0), parts[0].sums * extract(weights, 0)};
  for (int i = 1; i < std::ssize(parts); ++i) {
    all.total = fma(parts[i].total, extract(weights, i), all.total);
    all.sums = fma(parts[i].sums, extract(weights, i), all.sums);
  }
  return all;
}

Value higher(Value a, Value b) { return call_libm(a.dtype() == DType::f32 ? "fmaxf" : "fmax", {a, b}); }
Value highest_lane(Value scores) { return fold_lanes(scores, 0, scores.lanes(), higher); }
Value total_of_lanes(Value weights) { return fold_lanes(weights, 0, weights.lanes(), operator+); }

Value weights_of(Value scores, Value highest) {
  const Value exponents = scores - select(equal(highest, highest.like(-INFINITY)), highest.like(0), highest);
  if (scores.dtype() != DType::f32) return exp_of_negative(exponents);
  // The base changes only now, since masks hold the lowest finite number, which would overflow.
  const Value powers = exponents * std::numbers::log2e;
  std::vector<Value> weights;
  for (int lane = 0; lane < scores.lanes(); ++lane)
    weights.push_back(scores.builder->intrinsic(Intrinsic::quick_exp2, {extract(powers, lane)}, {DType::f32}));
  return vector_of(weights);
}

}  // namespace fusee::kernel::simt
