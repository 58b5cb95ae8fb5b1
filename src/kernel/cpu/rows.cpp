// The vector lanes run either along a row or across neighbouring rows, whichever is contiguous in memory.

#include <algorithm>

#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_space.h"
#include "kernel/ir/math.h"

namespace fusee::kernel {
namespace {

/// Beyond this many terms in a lane, an f32 sum would drift from PyTorch's pairwise one, so it is kept in f64.
constexpr int64_t longest_f32_sum = 1024;
constexpr int64_t widest_unrolled_window = 7;

class Rows {
 public:
  explicit Rows(Emitter& out) : out_(out), space_(out.group, out.target), lanes_along_row_(space_.lies_along_rows) {
    choose_lanes();
    const bool is_norm = space_.anchor.op == Prim::layer_norm || space_.anchor.op == Prim::rms_norm;
    if (space_.anchor.op == Prim::softmax || (is_norm && viewed(space_.operand)->op != Prim::input))
      kept_ = out.scratch(space_.dtype, space_.length * rows_at_once());
  }

  void emit() {
    Shape units = space_.across.extents;
    units.back() = ceil_div(units.back(), rows_at_once());
    const Sym per_task =
        max(pick_task_length(out_.group, elements_per_task) / max(space_.length * rows_at_once(), 1), 1);
    const Sym task = out_.task_in({ceil_div(product(units), per_task)})[0];
    out_.loop(piece(task, per_task, product(units)), [&](const Sym& unit) {
      Index counters = unflatten(unit, units);
      const Sym number = out_.bind(out_.value_of(counters.back()), units.back());
      out_.one_vector(number, whole(space_.across.extents.back()), rows_at_once(), [&](const Sym& row) {
        counters.back() = row;
        row_.assign(space_.sizes.size(), 0);
        space_.across.place(counters, space_.sizes, row_);
        row_in_vector_ = lanes_along_row_ ? 0 : row - number * lanes_;
        is_kept_ = false;
        emit_row();
      });
    });
  }

 private:
  using Visit = FunctionRef<void(const Index&, Value)>;
  using Combine = FunctionRef<Value(Value, Value)>;

  void choose_lanes() {
    const int native = out_.target.lanes();
    const int64_t along = space_.within.extents.back().hint();
    const int64_t across = space_.across.extents.back().hint();
    const auto is_short = [&](const Nest& nest) { return proves_at_most(nest.extents.back(), native / 2 - 1); };
    if (lanes_along_row_ ? is_short(space_.within) && across > along : is_short(space_.across) && along >= native)
      lanes_along_row_ = !lanes_along_row_;
    if (space_.anchor.op == Prim::scan) lanes_along_row_ = false;
    // Two vectors at a time hide the latency of adding to one.
    const Sym& extent = (lanes_along_row_ ? space_.within : space_.across).extents.back();
    lanes_ = extent == 1 ? 1 : extent.hint() >= 8 * native ? 2 * native : native;
  }

  int rows_at_once() const { return lanes_along_row_ ? 1 : lanes_; }

  /// One pass over the row. A row that is dear to compute is kept in scratch for the later ones.
  void for_each(Visit visit) {
    walk(visit, {});
    is_kept_ = kept_.has_value();
  }

  /// Replaces the current element for the later passes.
  void keep(Value value) { out_.write(*kept_, kept_offset_, value); }

  void walk(Visit visit, Index counters) {
    if (counters.size() == space_.within.loops.size()) {
      Index index = row_;
      space_.within.place(counters, space_.sizes, index);
      kept_offset_ = offset_of(counters, contiguous_strides(space_.within.extents)) * rows_at_once() + row_in_vector_;
      const Value x = is_kept_ ? out_.read(*kept_, kept_offset_) : out_.evaluate(space_.operand, index);
      if (kept_ && !is_kept_) keep(x);
      return visit(index, x);
    }
    const bool is_vector = lanes_along_row_ && counters.size() + 1 == space_.within.loops.size();
    const Range range = whole(space_.within.extents[counters.size()]);
    counters.emplace_back();
    const auto descend = [&](const Sym& counter) {
      counters.back() = counter;
      walk(visit, counters);
    };
    // With a window's columns unrolled, their masks are worked out once for all its rows.
    const bool is_window_row = !is_vector && counters.size() > 1 && counters.size() == space_.within.loops.size();
    if (is_window_row && range.extent.is_constant() && range.extent.constant() <= widest_unrolled_window) {
      for (int64_t column = 0; column < range.extent.constant(); ++column) descend(column);
    } else {
      out_.vector_loop(range, is_vector ? lanes_ : 1, descend);
    }
  }

  Variable accumulator(Value identity) const { return Variable(splat(identity, lanes_)); }

  void update(const Variable& accumulator, Value value) const {
    accumulator.set(lanes_along_row_ ? out_.if_active(value, accumulator.get()) : value);
  }

  Value total(const Variable& accumulator, Combine combine = std::plus()) const {
    Value value = accumulator.get();
    while (lanes_along_row_ && value.lanes() > 1) value = combine(half_of(value, 0), half_of(value, 1));
    return value;
  }

  Value fold(Value identity, Combine combine, FunctionRef<Value(Value)> term = std::identity()) {
    const Variable result = accumulator(identity);
    for_each([&](const Index&, Value x) { update(result, combine(result.get(), cast(term(x), identity.dtype()))); });
    return total(result, combine);
  }

  Value zero_for_sums(int64_t longest = longest_f32_sum) const {
    const bool is_short = proves_at_most(space_.length, longest * (lanes_along_row_ ? lanes_ : 1));
    return out_.number(0, is_float(space_.dtype) && !is_short ? DType::f64 : space_.dtype);
  }

  Value mean_from(Value sum) const { return cast(sum / cast(out_.value_of(space_.length), sum.dtype()), space_.dtype); }

  Value extreme(bool highest) const { return extreme_of(out_, space_.dtype, highest); }

  Value position_of_extreme(bool of_maximum) {
    const Variable values = accumulator(extreme(!of_maximum));
    const Variable positions = accumulator(out_.integer(INT64_MAX));
    for_each([&](const Index& index, Value x) {
      const Value at = out_.value_of(space_.position_in_row(index));
      const Value wins = beats(of_maximum, x, at, values.get(), positions.get());
      update(values, select(wins, x, values.get()));
      update(positions, select(wins, at, positions.get()));
    });
    Value best = values.get();
    Value at = positions.get();
    while (lanes_along_row_ && best.lanes() > 1) {
      const Value wins = beats(of_maximum, half_of(best, 1), half_of(at, 1), half_of(best, 0), half_of(at, 0));
      best = select(wins, half_of(best, 1), half_of(best, 0));
      at = select(wins, half_of(at, 1), half_of(at, 0));
    }
    return at;
  }

  Value reduced(const std::string& kind) {
    if (kind == "argmax" || kind == "argmin") return position_of_extreme(kind == "argmax");
    if (kind == "max") return fold(extreme(false), [](Value a, Value b) { return maximum(a, b); });
    if (kind == "min") return fold(extreme(true), [](Value a, Value b) { return minimum(a, b); });
    if (kind == "prod") return fold(out_.number(1, space_.dtype), std::multiplies());
    const Value sum = fold(zero_for_sums(64), std::plus());
    return kind == "mean" ? mean_from(sum) : cast(sum, space_.dtype);
  }

  void running_maximum() {
    const Variable running = accumulator(extreme(false));
    for_each([&](const Index& index, Value x) {
      running.set(maximum(running.get(), x));
      out_.store_anchor(index, running.get());
    });
  }

  void scan() {
    if (space_.anchor.kind() == "max") return running_maximum();
    const bool multiplies = space_.anchor.kind() == "prod";
    const Variable running =
        accumulator(out_.number(multiplies ? 1 : 0, is_float(space_.dtype) ? DType::f64 : space_.dtype));
    for_each([&](const Index& index, Value x) {
      running.set(arithmetic(multiplies ? Prim::mul : Prim::add, running.get(), cast(x, running.get().dtype())));
      out_.store_anchor(index, cast(running.get(), space_.dtype));
    });
  }

  Value inverse_deviation(Value variance) const {
    return variance.like(1) / arithmetic(Prim::sqrt, variance + space_.anchor.eps());
  }

  void layer_norm() {
    const Value zero = zero_for_sums();
    const Value rough_mean = mean_from(fold(zero, std::plus()));
    // The deviations' own mean corrects the first one, which matters for data far from zero.
    const Variable deviations = accumulator(zero);
    const Variable squares = accumulator(zero);
    for_each([&](const Index&, Value x) {
      const Value deviation = cast(x - rough_mean, zero.dtype());
      update(deviations, deviations.get() + deviation);
      update(squares, fma(deviation, deviation, squares.get()));
    });
    const Value correction = mean_from(total(deviations));
    const Value scale =
        inverse_deviation(larger(mean_from(total(squares)) - correction * correction, correction.like(0)));
    for_each([&](const Index& index, Value x) { out_.store_anchor(index, (x - rough_mean - correction) * scale); });
  }

  void rms_norm() {
    const Value scale = inverse_deviation(mean_from(fold(zero_for_sums(), std::plus(), [](Value x) { return x * x; })));
    for_each([&](const Index& index, Value x) { out_.store_anchor(index, x * scale); });
  }

  void softmax() {
    const Value highest = fold(extreme(false), [](Value a, Value b) { return maximum(a, b); });
    const auto weight = [&](Value x) {
      const Value power = exp_of_negative(x - highest);
      keep(power);
      return power;
    };
    const Value scale = highest.like(1) / cast(fold(zero_for_sums(), std::plus(), weight), space_.dtype);
    for_each([&](const Index& index, Value x) {
      const Value probability = x * scale;
      out_.store_anchor(index, space_.anchor.zeroes_masked_rows()
                                   ? select(equal(highest, extreme(false)), x.like(0), probability)
                                   : probability);
    });
  }

  void emit_row() {
    switch (space_.anchor.op) {
      case Prim::reduce:
        return out_.store_anchor(row_, reduced(space_.anchor.kind()));
      case Prim::scan:
        return scan();
      case Prim::layer_norm:
        return layer_norm();
      case Prim::rms_norm:
        return rms_norm();
      default:
        return softmax();
    }
  }

  Emitter& out_;
  const RowSpace space_;
  bool lanes_along_row_ = true;
  int lanes_ = 1;
  /// The first element of the current row.
  Index row_;
  Sym row_in_vector_;
  std::optional<Buffer> kept_;
  Sym kept_offset_;
  bool is_kept_ = false;
};

}  // namespace

void emit_rows(Emitter& out) { Rows(out).emit(); }

}  // namespace fusee::kernel
