// A row is the set of elements that one reduction, scan, norm or softmax combines. The vector lanes run either along a
// row or across neighbouring rows, whichever is contiguous in memory.

#include <algorithm>
#include <cmath>

#include "kernel/math.h"
#include "kernel/templates.h"

namespace fusee::kernel {
namespace {

/// Beyond this many terms in a lane, an f32 sum would drift from PyTorch's pairwise one, so it is kept in f64.
constexpr int64_t longest_f32_sum = 1024;
constexpr int64_t widest_unrolled_window = 7;

class Rows {
 public:
  explicit Rows(Emitter& out)
      : out_(out),
        anchor_(*out.group.anchor),
        operand_(anchor_.operands[0]),
        sizes_(operand_->sizes()),
        dims_(anchor_.dims(0)),
        dtype_(operand_->type.dtype),
        length_(product(pick(sizes_, dims_))) {
    const Probe probe(out, sizes_, [&](Emitter& trial, const Index& index) {
      trial.evaluate(operand_, index);
      if (anchor_.type.dtype == DType::i64) trial.value_of(position_in_row(index));
      trial.store_anchor(anchor_.op == Prim::reduce ? first_of_row(index) : index, trial.number(0, anchor_.type.dtype));
    });
    Dims within;
    Dims across;
    for (int dim : anchor_.memory_order()) {
      (contains(dims_, dim) ? within : across).push_back(dim);
      if (sizes_[dim] != 1) lanes_along_row_ = contains(dims_, dim);
    }
    within_ = probe.nest(within);
    across_ = probe.nest(across);
    choose_lanes();
    const bool is_norm = anchor_.op == Prim::layer_norm || anchor_.op == Prim::rms_norm;
    if (anchor_.op == Prim::softmax || (is_norm && viewed(operand_)->op != Prim::input))
      kept_ = out.scratch(dtype_, length_ * rows_at_once());
  }

  void emit() {
    Shape units = across_.extents;
    units.back() = ceil_div(units.back(), rows_at_once());
    const Sym per_task = max(elements_per_task / max(length_ * rows_at_once(), 1), 1);
    const Sym task = out_.task_in({ceil_div(product(units), per_task)})[0];
    out_.loop(piece(task, per_task, product(units)), [&](const Sym& unit) {
      Index counters = unflatten(unit, units);
      const Sym number = out_.bind(out_.value_of(counters.back()), units.back());
      out_.one_vector(number, whole(across_.extents.back()), rows_at_once(), [&](const Sym& row) {
        counters.back() = row;
        row_.assign(sizes_.size(), 0);
        across_.place(counters, sizes_, row_);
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
    const int64_t along = within_.extents.back().hint();
    const int64_t across = across_.extents.back().hint();
    const auto is_short = [&](const Nest& nest) { return proves_at_most(nest.extents.back(), native / 2 - 1); };
    if (lanes_along_row_ ? is_short(within_) && across > along : is_short(across_) && along >= native)
      lanes_along_row_ = !lanes_along_row_;
    if (anchor_.op == Prim::scan) lanes_along_row_ = false;
    // Two vectors at a time hide the latency of adding to one.
    const Sym& extent = (lanes_along_row_ ? within_ : across_).extents.back();
    lanes_ = extent == 1 ? 1 : extent.hint() >= 8 * native ? 2 * native : native;
  }

  Index first_of_row(Index index) const {
    for (int dim : dims_) index[dim] = 0;
    return index;
  }

  Sym position_in_row(const Index& index) const {
    return offset_of(pick(index, dims_), contiguous_strides(pick(sizes_, dims_)));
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
    if (counters.size() == within_.loops.size()) {
      Index index = row_;
      within_.place(counters, sizes_, index);
      kept_offset_ = offset_of(counters, contiguous_strides(within_.extents)) * rows_at_once() + row_in_vector_;
      const Value x = is_kept_ ? out_.read(*kept_, kept_offset_) : out_.evaluate(operand_, index);
      if (kept_ && !is_kept_) keep(x);
      return visit(index, x);
    }
    const bool is_vector = lanes_along_row_ && counters.size() + 1 == within_.loops.size();
    const Range range = whole(within_.extents[counters.size()]);
    counters.emplace_back();
    const auto descend = [&](const Sym& counter) {
      counters.back() = counter;
      walk(visit, counters);
    };
    // With a window's columns unrolled, their masks are worked out once for all its rows.
    const bool is_window_row = !is_vector && counters.size() > 1 && counters.size() == within_.loops.size();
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
    const bool is_short = proves_at_most(length_, longest * (lanes_along_row_ ? lanes_ : 1));
    return out_.number(0, is_float(dtype_) && !is_short ? DType::f64 : dtype_);
  }

  Value mean_from(Value sum) const { return cast(sum / cast(out_.value_of(length_), sum.dtype()), dtype_); }

  Value extreme(bool highest) const {
    if (is_float(dtype_)) return out_.number(highest ? INFINITY : -INFINITY, dtype_);
    return out_.integer(highest ? highest_integer(dtype_) : lowest_integer(dtype_), dtype_);
  }

  Value position_of_extreme(bool of_maximum) {
    const auto beats = [&](Value x, Value at, Value best, Value best_at) {
      const Value ties = equal(x, best) | (is_nan(x) & is_nan(best));
      return (of_maximum ? best < x : x < best) | (is_nan(x) & !is_nan(best)) | (ties & (at < best_at));
    };
    const Variable values = accumulator(extreme(!of_maximum));
    const Variable positions = accumulator(out_.integer(INT64_MAX));
    for_each([&](const Index& index, Value x) {
      const Value at = out_.value_of(position_in_row(index));
      const Value wins = beats(x, at, values.get(), positions.get());
      update(values, select(wins, x, values.get()));
      update(positions, select(wins, at, positions.get()));
    });
    Value best = values.get();
    Value at = positions.get();
    while (lanes_along_row_ && best.lanes() > 1) {
      const Value wins = beats(half_of(best, 1), half_of(at, 1), half_of(best, 0), half_of(at, 0));
      best = select(wins, half_of(best, 1), half_of(best, 0));
      at = select(wins, half_of(at, 1), half_of(at, 0));
    }
    return at;
  }

  Value reduced(const std::string& kind) {
    if (kind == "argmax" || kind == "argmin") return position_of_extreme(kind == "argmax");
    if (kind == "max") return fold(extreme(false), [](Value a, Value b) { return maximum(a, b); });
    if (kind == "min") return fold(extreme(true), [](Value a, Value b) { return minimum(a, b); });
    if (kind == "prod") return fold(out_.number(1, dtype_), std::multiplies());
    const Value sum = fold(zero_for_sums(64), std::plus());
    return kind == "mean" ? mean_from(sum) : cast(sum, dtype_);
  }

  void scan() {
    const bool multiplies = anchor_.text(1) == "prod";
    const Variable running = accumulator(out_.number(multiplies ? 1 : 0, is_float(dtype_) ? DType::f64 : dtype_));
    for_each([&](const Index& index, Value x) {
      running.set(arithmetic(multiplies ? Prim::mul : Prim::add, running.get(), cast(x, running.get().dtype())));
      out_.store_anchor(index, cast(running.get(), dtype_));
    });
  }

  Value inverse_deviation(Value variance) const {
    return variance.like(1) / arithmetic(Prim::sqrt, variance + anchor_.real(1));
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
    const Value scale = highest.like(1) / cast(fold(zero_for_sums(), std::plus(), weight), dtype_);
    for_each([&](const Index& index, Value x) {
      const Value probability = x * scale;
      out_.store_anchor(index,
                        anchor_.flag(1) ? select(equal(highest, extreme(false)), x.like(0), probability) : probability);
    });
  }

  void emit_row() {
    switch (anchor_.op) {
      case Prim::reduce:
        return out_.store_anchor(row_, reduced(anchor_.text(1)));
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
  const Node& anchor_;
  const Node* operand_;
  const Shape& sizes_;
  const Dims dims_;
  const DType dtype_;
  const Sym length_;
  Nest within_;
  Nest across_;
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
