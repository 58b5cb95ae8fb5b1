// Reductions, norms and softmax.

#include <numbers>

#include "kernel/gpu/row_team.h"
#include "kernel/gpu/templates.h"
#include "kernel/ir/math.h"

namespace fusee::kernel::simt {
namespace {

using Element = RowTeam::Element;

/// Deviations from a row's first element have a variance that is good to its length times f32's precision. Up to this
/// length, a result in half precision cannot tell.
constexpr int64_t longest_without_mean = 2048;

Partial itself(const Element& element) { return {element.x}; }

Fold fold_for(RowTeam& out, const std::string& kind) {
  const DType dtype = out.space.dtype;
  if (kind == "max") return fold_by(extreme_of(out, dtype, false), maximum);
  if (kind == "min") return fold_by(extreme_of(out, dtype, true), minimum);
  if (kind == "prod") return fold_by(out.number(1, dtype), std::multiplies());
  if (!kind.starts_with("arg")) return sums(out, dtype);
  const bool for_maximum = kind == "argmax";
  return {{extreme_of(out, dtype, !for_maximum), extreme_of(out, out.position_type(), true)},
          [=](const Partial& a, const Partial& b) { return select(beats(for_maximum, b[0], b[1], a[0], a[1]), b, a); }};
}

Value length_of(RowTeam& out) { return cast(out.value_of(out.space.length), out.space.dtype); }

Kernels generate_reduction(const Group& group, const Target& target, const RowSpace& space,
                           const RowSchedule& schedule) {
  const std::string& kind = space.anchor.kind();
  const bool is_split = schedule.parts > 1;
  const auto fold_row = [&](RowTeam& out) {
    out.load_ahead();
    return out.fold_row(fold_for(out, kind), [&](const Element& element) {
      return kind.starts_with("arg") ? Partial{element.x, element.at} : itself(element);
    });
  };
  Kernels kernels;
  if (is_split) {
    RowTeam out(group, target, space, schedule, true);
    out.save_part(fold_row(out));
    kernels.push_back(out.finish());
  }
  RowTeam out(group, target, space, schedule, false);
  Value result = (is_split ? out.fold_parts(fold_for(out, kind), schedule.parts) : fold_row(out)).back();
  // A sum starts from +0, which shows if all of its terms are -0.
  if (kind == "sum" || kind == "mean") result = result + 0;
  out.store_row(kind == "mean" ? result / length_of(out) : cast(result, space.anchor.type.dtype));
  kernels.push_back(out.finish());
  return kernels;
}

Value mean_from(RowTeam& out, Value sum) { return sum * (sum.like(1) / length_of(out)); }

Value inverse_deviation(const RowTeam& out, Value variance) {
  return variance.like(1) / arithmetic(Prim::sqrt, variance + out.space.anchor.eps());
}

void store_each(RowTeam& out, FunctionRef<Value(Value)> result) {
  out.for_each_batch([&](const RowTeam::Batch& batch) {
    for (const Element& element : batch) out.store_element(element, result(element.x));
  });
}

void layer_norm(RowTeam& out) {
  const DType dtype = out.space.dtype;
  const bool needs_mean = !is_half(out.group.root().type.dtype) || !out.schedule.fits ||
                          !proves_at_most(out.space.length, longest_without_mean);
  const Value centre = needs_mean ? mean_from(out, out.fold_row(sums(out, dtype), &itself)[0]) : out.first_element();
  // The deviations' own mean corrects the centre, which matters for data far from zero.
  const Partial moments = out.fold_row(sums(out, dtype, 2), [&](const Element& element) {
    const Value deviation = element.x - centre;
    return Partial{deviation, deviation * deviation};
  });
  const Value correction = mean_from(out, moments[0]);
  const Value scale =
      inverse_deviation(out, larger(mean_from(out, moments[1]) - correction * correction, correction.like(0)));
  store_each(out, [&](Value x) { return (x - centre - correction) * scale; });
}

void rms_norm(RowTeam& out) {
  const Value squares = out.fold_row(sums(out, out.space.dtype),
                                     [](const Element& element) { return Partial{element.x * element.x}; })[0];
  const Value scale = inverse_deviation(out, mean_from(out, squares));
  store_each(out, [&](Value x) { return x * scale; });
}

void softmax(RowTeam& out) {
  const bool zero_masked_rows = out.space.anchor.zeroes_masked_rows();
  const Value lowest = extreme_of(out, out.space.dtype, false);
  const Value highest = out.fold_row(fold_by(lowest, maximum), &itself)[0];
  const Value is_masked = equal(highest, lowest);
  // In a row that fits, the compiler sees that both passes want the same powers.
  const auto power = [&](Value x) {
    if (x.dtype() != DType::f32 || !is_half(out.group.root().type.dtype)) return exp_of_negative(x - highest);
    const Value exponents = (x - highest) * std::numbers::log2e;
    std::vector<Value> powers;
    for (int lane = 0; lane < x.lanes(); ++lane)
      powers.push_back(out.intrinsic(Intrinsic::quick_exp2, {extract(exponents, lane)}, {DType::f32}));
    return vector_of(powers);
  };
  const Value sum =
      out.fold_row(sums(out, out.space.dtype), [&](const Element& element) { return Partial{power(element.x)}; })[0];
  const Value scale = sum.like(1) / sum;
  store_each(out, [&](Value x) {
    const Value probability = power(x) * scale;
    return zero_masked_rows ? select(is_masked, x.like(0), probability) : probability;
  });
}

}  // namespace

Kernels generate_rows(const Group& group, const Target& target) {
  const RowSpace space(group, target);
  const RowSchedule schedule = schedule_rows(space, group, target);
  const Prim op = space.anchor.op;
  if (op == Prim::reduce) return generate_reduction(group, target, space, schedule);
  RowTeam out(group, target, space, schedule, false);
  out.load_ahead();
  op == Prim::layer_norm ? layer_norm(out) : op == Prim::rms_norm ? rms_norm(out) : softmax(out);
  Kernel kernel = out.finish();
  kernel.resident_blocks = schedule.resident_blocks;
  return {kernel};
}

}  // namespace fusee::kernel::simt
