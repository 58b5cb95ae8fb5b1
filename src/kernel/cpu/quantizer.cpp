#include "kernel/cpu/quantizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "graph/cells.h"
#include "kernel/cpu/gemm/integer_tiles.h"
#include "kernel/cpu/gemm/row_operand.h"
#include "kernel/cpu/loop_nest.h"
#include "kernel/cpu/templates.h"
#include "kernel/ir/floats.h"

namespace fusee::kernel {
namespace {

constexpr int64_t word_bytes = 4;
/// So many floats wait in level 1 to be quantised together.
constexpr int64_t staged_values = 4096;

Value signs(Builder& out, int lanes, FunctionRef<int(int)> sign_of) {
  std::vector<int> picks;
  for (int lane = 0; lane < lanes; ++lane) picks.push_back(sign_of(lane) > 0 ? 0 : lanes);
  return shuffle(splat(out.number(1, DType::f32), lanes), splat(out.number(-1, DType::f32), lanes), picks);
}

/// Each lane's partner, whose number differs in one bit.
Value partners(Value vector, int bit) {
  std::vector<int> picks;
  for (int lane = 0; lane < vector.lanes(); ++lane) picks.push_back(lane ^ bit);
  return shuffle(vector, vector, picks);
}

/// The fast Walsh-Hadamard transform. Its stages have one order for vectors of any width, and so the same bits.
void rotate(std::vector<Value>& vectors) {
  Builder& out = *vectors[0].builder;
  const int lanes = vectors[0].lanes();
  for (int first = 0; Value & x : vectors) {
    x = x * signs(out, lanes, [&](int lane) { return rotation_sign(first + lane); });
    for (int bit = 1; bit < lanes; bit *= 2)
      x = fma(x, signs(out, lanes, [&](int lane) { return hadamard_sign(lane, bit); }), partners(x, bit));
    first += lanes;
  }
  for (size_t bit = 1; bit < vectors.size(); bit *= 2)
    for (size_t i = 0; i < vectors.size(); ++i)
      if ((i & bit) == 0)
        std::tie(vectors[i], vectors[i + bit]) =
            std::pair(vectors[i] + vectors[i + bit], vectors[i] - vectors[i + bit]);
}

/// Each step is a loop over all cells, so that none waits for a long chain of instructions. Between the steps, each
/// cell has a vector of partial maxima or sums, and the lanes of as many of those are combined at once.
class Quantizer {
 public:
  Quantizer(const Target& target, const Node& to_cells)
      : lanes_(target.lanes()),
        cell_(to_cells.cell_size()),
        rotates_(to_cells.rotates()),
        largest_(largest_activation(to_cells.weight_zero(), target)),
        has_sums_(to_cells.weight_zero() != 0),
        zero_(has_signed_weights(to_cells.weight_zero(), target) ? 0 : to_cells.weight_zero()) {}

  std::string name() const {
    return fmt::format("fusee_quantize_{}_{}_{}{}", cell_, largest_, has_sums_ ? std::to_string(zero_) : "unsigned",
                       rotates_ ? "_rotated" : "");
  }

  void emit(Builder& out) {
    out_ = &out;
    floats_ = out.parameter(pointer_type);
    partials_ = out.parameter(pointer_type);
    words_ = out.parameter(pointer_type);
    row_stride_ = out.parameter();
    rows_ = out.parameter();
    cells_in_row_ = out.parameter();
    out.repeat(out.integer(0), rows_ * cells_in_row_, [&](Value cell) { rotate_and_measure(cell); });
    combine_partials(&larger, [&](Value place, Value largest) {
      // Below 2^-100, an inverse might overflow.
      const Value scale = bitcast(larger(largest, largest.like(27 << 23)), DType::f32) * (1.0 / largest_);
      store(place, scale);
      store(advance(place, lanes_ * word_bytes), scale.like(1) / scale);
    });
    for_each_cell([&](Value cell, Value place) { round_to_bytes(cell, place); });
    if (!has_sums_) return;
    combine_partials(std::plus(), [&](Value place, Value sums) { store(place, sums * -zero_); });
    for_each_cell([&](Value cell, Value place) {
      store(advance(place, cell_ + word_bytes), load(total_of(cell), {DType::i32}));
    });
  }

 private:
  /// The lanes of a cell's partial results are followed by two vectors for what they are combined into.
  Value batch_at(Value number) const { return advance(partials_, number * (lanes_ * (lanes_ + 2) * word_bytes)); }
  Value batch_of(Value cell) const { return batch_at(quotient(cell, cell.like(lanes_))); }
  Value lane_of(Value cell) const { return (cell & cell.like(lanes_ - 1)) * word_bytes; }
  Value partial_of(Value cell) const { return advance(batch_of(cell), lane_of(cell) * lanes_); }
  Value total_of(Value cell) const { return advance(batch_of(cell), lane_of(cell) + lanes_ * lanes_ * word_bytes); }
  Value vector_at(Value cell, int first) const { return advance(floats_, (cell * cell_ + first) * word_bytes); }

  void for_each_cell(FunctionRef<void(Value cell, Value place)> body) const {
    out_->repeat(out_->integer(0), rows_, [&](Value row) {
      out_->repeat(out_->integer(0), cells_in_row_, [&](Value cell) {
        body(row * cells_in_row_ + cell,
             advance(words_, row * row_stride_ + cell * (words_in_cell(cell_) * word_bytes)));
      });
    });
  }

  void combine_partials(FunctionRef<Value(Value, Value)> combine, FunctionRef<void(Value, Value)> finish) const {
    const Value batches = quotient(rows_ * cells_in_row_ + (lanes_ - 1), out_->integer(lanes_));
    out_->repeat(out_->integer(0), batches, [&](Value number) {
      std::vector<Value> partials;
      for (int cell = 0; cell < lanes_; ++cell)
        partials.push_back(load(advance(batch_at(number), cell * word_bytes * lanes_), {DType::i32, lanes_}));
      finish(advance(batch_at(number), word_bytes * lanes_ * lanes_), combine_lanes(partials, combine));
    });
  }

  /// As integers, magnitudes keep their order, and NaN is the largest: through the scale it reaches the result.
  void rotate_and_measure(Value cell) const {
    std::optional<Value> largest;
    const int run = rotation_size(cell_);
    for (int first = 0; first < cell_; first += run) {
      std::vector<Value> vectors;
      for (int k = first; k < first + run; k += lanes_)
        vectors.push_back(load(vector_at(cell, k), {DType::f32, lanes_}));
      if (rotates_) rotate(vectors);
      for (int k = first; const Value x : vectors) {
        if (rotates_) store(vector_at(cell, std::exchange(k, k + lanes_)), x);
        const Value magnitude = bitcast(x, DType::i32) & out_->integer(INT32_MAX, DType::i32);
        largest = largest ? larger(*largest, magnitude) : magnitude;
      }
    }
    store(partial_of(cell), *largest);
  }

  void round_to_bytes(Value cell, Value place) const {
    const Value inverse = load(advance(total_of(cell), lanes_ * word_bytes), {DType::f32});
    // Each of the terms brings the rounder's bits along.
    const double shift = rounder(inverse);
    const auto surplus = static_cast<int32_t>(std::bit_cast<uint32_t>(static_cast<float>(shift)) * (cell_ / lanes_));
    Value sums = out_->integer(-int64_t{surplus}, DType::i32);
    for (int k = 0; k < cell_; k += lanes_) {
      const Value x = load(vector_at(cell, k), {DType::f32, lanes_});
      const Value rounded = bitcast(fma(x, inverse, x.like(shift)), DType::i32);
      store(advance(place, k), cast(rounded, DType::i8));
      sums = sums + rounded;
    }
    store(advance(place, cell_), load(total_of(cell), {DType::f32}));
    if (has_sums_) store(partial_of(cell), sums);
  }

  const int lanes_;
  const int cell_;
  const bool rotates_;
  const int largest_;
  /// Beside weights with a sign, nothing reads them.
  const bool has_sums_;
  const int zero_;
  Builder* out_ = nullptr;
  /// The cells' values, without gaps.
  Value floats_;
  Value partials_;
  Value words_;
  Value row_stride_;
  Value rows_;
  Value cells_in_row_;
};

}  // namespace

void quantize_rows(Emitter& out, const Node& to_cells, const Range& rows, const Sym& columns, const Sym& most_columns,
                   const Matrix& to, RowWriter write) {
  const int cell = to_cells.cell_size();
  const int lanes = out.target.lanes();
  const int64_t widest = round_up(most_columns, cell).constant();
  const int64_t rows_at_once = rows.size() == 1 ? 1 : std::max<int64_t>(staged_values / widest, 1);
  const Buffer floats = out.scratch(DType::f32, rows_at_once * widest + lanes);
  const Buffer partials = out.scratch(DType::i32, round_up(rows_at_once * widest / cell, lanes) * (lanes + 2));
  const Sym stride = round_up(columns, cell);
  const Sym count = rows_at_once == 1 ? rows.size() : ceil_div(rows.size(), rows_at_once);
  out.loop({0, count, ceil_div(rows.extent, rows_at_once)}, [&](const Sym& number) {
    const Sym first = rows.begin + number * rows_at_once;
    const Range some{first, rows_at_once == 1 ? first + 1 : min(first + rows_at_once, rows.end), rows.extent};
    out.loop(some, [&](const Sym& row) {
      const Sym start = (row - first) * stride;
      if (!proves_multiple(to_cells.operands[0]->sizes()[1], cell))
        out.loop({columns / lanes, stride / lanes, widest / lanes}, [&](const Sym& vector) {
          store(out.address(floats, start + vector * lanes), splat(out.number(0, DType::f32), lanes));
        });
      write(row, floats, start);
    });
    Quantizer quantizer(out.target, to_cells);
    out.call_subroutine(
        quantizer.name(), [&](Builder& own) { quantizer.emit(own); },
        {floats.base, partials.base, out.address(to.buffer, to.offset + (first - rows.begin) * to.stride),
         out.value_of(to.stride * word_bytes), out.value_of(some.size()), out.value_of(stride / cell)});
  });
}

void store_cells(Emitter& out, const Range& rows, const Range& columns, const Sym& most_columns, RowWriter write) {
  const Node& to_cells = *out.group.cells();
  const Sym stride = out.group.root().strides()[0];
  const Sym offset = rows.begin * stride + columns.begin / to_cells.cell_size() * words_in_cell(to_cells.cell_size());
  quantize_rows(out, to_cells, rows, columns.size(), most_columns, {out.buffer_of(&out.group.root()), offset, stride},
                write);
}

void emit_cells(Emitter& out) {
  const Slab values{out.group.cells()->operands[0]};
  const Sym per_task = max(task_length(out.group) / values.columns(), 1);
  const Range rows = piece(out.task_in({ceil_div(values.rows(), per_task)})[0], per_task, values.rows());
  const Range all = whole(values.columns());
  store_cells(out, rows, all, all.extent, [&](const Sym& row, const Buffer& buffer, const Sym& offset) {
    copy_row(out, values, row, all, buffer, offset);
  });
}

}  // namespace fusee::kernel
