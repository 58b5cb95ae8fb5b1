#include "kernel/fusion/row_statistics.h"

#include "kernel/fusion/row_space.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

using Statistic = Evaluator::Statistic;

Partial itself(Value element, Value) { return {element}; }

/// Whether `x` at position `at` is a better maximum or minimum. NaN wins, and ties go to the first.
Value beats(bool for_maximum, Value x, Value at, Value best, Value best_at) {
  const Value ties = equal(x, best) | (is_nan(x) & is_nan(best));
  return (for_maximum ? best < x : x < best) | (is_nan(x) & !is_nan(best)) | (ties & (at < best_at));
}

struct Formulas {
  Loops& out;
  const Node& node;
  Row& row;
  const DType dtype = node.operands[0]->type.dtype;

  Value length() const { return cast(out.value_of(product(pick(node.operands[0]->sizes(), node.dims()))), dtype); }

  /// A division is slow on a GPU, where every thread of the row's team would do it.
  Value mean_from(Value sum) const { return out.for_gpu ? sum * (sum.like(1) / length()) : sum / length(); }

  Value inverse_deviation(Value variance) const {
    return variance.like(1) / arithmetic(Prim::sqrt, variance + node.eps());
  }

  Value reduction() const {
    const std::string& kind = node.kind();
    const Fold how = fold_for(out, kind, dtype);
    if (kind.starts_with("arg"))
      return cast(row.fold(how, [](Value x, Value at) { return Partial{x, at}; })[1], node.type.dtype);
    const Value total = row.fold(how, &itself)[0];
    // A sum starts from +0, which shows if all of its terms are -0.
    return kind == "mean" ? (total + 0) / length() : kind == "sum" ? total + 0 : total;
  }

  Statistic layer_norm() const {
    const std::optional<Value> quick = row.quick_centre();
    const Value centre = quick ? *quick : mean_from(row.fold(sums(out, dtype), &itself)[0]);
    // The deviations' own mean corrects the centre, which matters for data far from zero.
    const Partial moments = row.fold(sums(out, dtype, 2), [&](Value x, Value) {
      const Value deviation = x - centre;
      return Partial{deviation, deviation * deviation};
    });
    const Value correction = mean_from(moments[0]);
    const Value scale = inverse_deviation(larger(mean_from(moments[1]) - correction * correction, correction.like(0)));
    return [=](Value x) { return (x - centre - correction) * scale; };
  }

  Statistic rms_norm() const {
    const Value squares = row.fold(sums(out, dtype), [](Value x, Value) { return Partial{x * x}; })[0];
    return [scale = inverse_deviation(mean_from(squares))](Value x) { return x * scale; };
  }

  Statistic softmax() const {
    const Fold maxima = fold_for(out, "max", dtype);
    const Value highest = row.fold(maxima, &itself)[0];
    row.exponentiate(highest);
    const Value scale = highest.like(1) / row.fold(sums(out, dtype), &itself)[0];
    if (!node.zeroes_masked_rows()) return [=](Value power) { return power * scale; };
    const Value is_masked = equal(highest, maxima.identity[0]);
    return [=](Value power) { return select(is_masked, power.like(0), power * scale); };
  }
};

}  // namespace

Statistic compute_statistic(Loops& out, const Node& node, Row& row) {
  const Formulas formulas{out, node, row};
  if (node.op == Prim::reduce) return [result = formulas.reduction()](Value) { return result; };
  if (node.op == Prim::layer_norm) return formulas.layer_norm();
  return node.op == Prim::rms_norm ? formulas.rms_norm() : formulas.softmax();
}

Fold fold_for(Loops& out, const std::string& kind, DType dtype) {
  if (kind == "max") return fold_by(extreme_of(out, dtype, false), maximum);
  if (kind == "min") return fold_by(extreme_of(out, dtype, true), minimum);
  if (kind == "prod") return fold_by(out.number(1, dtype), std::multiplies());
  if (!kind.starts_with("arg")) return sums(out, dtype);
  const bool for_maximum = kind == "argmax";
  const auto combine = [=](const Partial& a, const Partial& b) {
    return select(beats(for_maximum, b[0], b[1], a[0], a[1]), b, a);
  };
  const auto append = [=](const Partial& a, const Partial& b) {
    return select((for_maximum ? b[0] <= a[0] : a[0] <= b[0]) | is_nan(a[0]), a, b);
  };
  // If no element beats the identity, all are equal to it, and the first one wins.
  return {.identity = {extreme_of(out, dtype, !for_maximum), out.integer(0, out.position_type())},
          .combine = combine,
          .append = append};
}

}  // namespace fusee::kernel
