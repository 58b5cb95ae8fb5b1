#include "kernel/tiles.h"

#include <fmt/core.h>

#include "kernel/lookahead.h"

namespace fusee::kernel {
namespace {

/// The smaller tile for rows that are left over.
constexpr int short_tile_rows = 4;

/// A tile's parameters. Strides and distances are in bytes.
struct TileParameters {
  explicit TileParameters(Builder& out)
      : broadcast(out.parameter(pointer_type)),
        row_stride(out.parameter()),
        panel(out.parameter(pointer_type)),
        panel_stride(out.parameter()),
        depth(out.parameter()),
        depth_stride(out.parameter()),
        result(out.parameter(pointer_type)),
        result_stride(out.parameter()),
        rows(out.parameter()),
        continues(out.parameter()),
        lookahead(out.parameter(pointer_type)),
        fetch_distance(out.parameter()) {}

  /// Rows that do not exist repeat the last one.
  std::vector<Value> row_pointers(int count) const {
    std::vector<Value> pointers;
    for (int row = 0; row < count; ++row)
      pointers.push_back(advance(broadcast, smaller(rows.like(row), rows + -1) * row_stride));
    return pointers;
  }

  Value result_at(int row, int64_t bytes) const { return advance(advance(result, result_stride * row), bytes); }
  Value starts_afresh() const { return equal(continues, continues.like(0)); }

  Value broadcast, row_stride, panel, panel_stride, depth, depth_stride, result, result_stride, rows, continues,
      lookahead, fetch_distance;
};

void call_tile(Emitter& out, const std::string& name, const TileProduct& product) {
  const int64_t size = byte_size(product.result.buffer.dtype);
  const auto bytes = [&](const Sym& elements) { return out.value_of(elements * size); };
  const auto start = [&](const Matrix& matrix) { return out.address(matrix.buffer, matrix.offset); };
  out.call(name, {start(product.broadcast), bytes(product.broadcast.stride), start(product.panel),
                  bytes(product.panel.stride), out.value_of(product.depth), bytes(product.depth_stride),
                  start(product.result), bytes(product.result.stride), out.value_of(product.rows),
                  out.value_of(product.continues), product.lookahead, out.value_of(product.fetch_distance)});
}

/// Transposes every square of `rows.size()` lanes, by swapping the off-diagonal quarters of ever smaller blocks.
void transpose_registers(std::vector<Value>& rows) {
  const int lanes = rows[0].lanes();
  for (int half = static_cast<int>(rows.size()) / 2; half > 0; half /= 2) {
    std::vector<int> lower;
    std::vector<int> upper;
    for (int lane = 0; lane < lanes; ++lane) {
      lower.push_back((lane & half) == 0 ? lane : lanes + lane - half);
      upper.push_back(lower.back() + half);
    }
    for (size_t row = 0; row < rows.size(); ++row)
      if ((row & half) == 0)
        std::tie(rows[row], rows[row + half]) =
            std::pair(shuffle(rows[row], rows[row + half], lower), shuffle(rows[row], rows[row + half], upper));
  }
}

/// Fills a vector with copies of `count` neighbouring elements.
Value load_repeated(Value pointer, ValueType vector, int count) {
  const Value elements = load(pointer, {vector.dtype, count});
  if (count == 1) return splat(elements, vector.lanes);
  std::vector<int> picks;
  for (int lane = 0; lane < vector.lanes; ++lane) picks.push_back(lane % count);
  return shuffle(elements, elements, picks);
}

/// Each step covers `depth_per_step` values of k: 1, or `fold`.
Function panel_tile(const std::string& name, ValueType vector, int rows, int vectors, int depth_per_step) {
  Builder out(name);
  const TileParameters in(out);
  const int64_t vector_bytes = vector.lanes * byte_size(vector.dtype);
  // Two FMA units with a latency of 4 need 8 independent sums, so a narrow tile keeps even and odd steps apart.
  const int banks = rows * vectors < 8 ? 2 : 1;
  std::vector<Variable> sums;
  for (int i = 0; i < banks * rows * vectors; ++i) sums.emplace_back(splat(out.number(0, vector.dtype), vector.lanes));
  const auto sum = [&](int row, int column, int bank = 0) -> const Variable& {
    return sums[(bank * rows + row) * vectors + column];
  };
  const std::vector<Value> row_pointers = in.row_pointers(rows);
  const Variable panel(in.panel);
  const Variable position(out.integer(0));
  const Value depth_stride = in.depth_stride * depth_per_step;
  const auto step = [&](int bank) {
    std::vector<Value> columns;
    for (int column = 0; column < vectors; ++column)
      columns.push_back(load(advance(panel.get(), column * vector_bytes), vector));
    for (int row = 0; row < rows; ++row) {
      const Value element = load_repeated(advance(row_pointers[row], position.get()), vector, depth_per_step);
      for (int column = 0; column < vectors; ++column)
        sum(row, column, bank).set(fma(element, columns[column], sum(row, column, bank).get()));
    }
    panel.set(advance(panel.get(), in.panel_stride));
    position.set(position.get() + depth_stride);
  };
  const Fetcher fetcher(in.lookahead, in.broadcast, in.fetch_distance);
  const int steps_per_turn = Lookahead::steps_per_turn / depth_per_step;
  const Value turns = quotient(in.depth, out.integer(Lookahead::steps_per_turn));
  out.repeat(out.integer(0), turns, [&](Value turn) {
    fetcher.take_turn(turn);
    for (int i = 0; i < steps_per_turn; ++i) step(i % banks);
  });
  out.repeat(turns * steps_per_turn, quotient(in.depth, out.integer(depth_per_step)), [&](Value) { step(0); });

  std::vector<std::pair<Value, Value>> results;
  for (int row = 0; row < rows; ++row) {
    std::vector<Value> totals;
    for (int column = 0; column < vectors; ++column)
      totals.push_back(banks == 1 ? sum(row, column).get() : sum(row, column).get() + sum(row, column, 1).get());
    if (depth_per_step == fold) {
      transpose_registers(totals);
      totals = {(totals[0] + totals[1]) + (totals[2] + totals[3])};
    }
    for (int column = 0; column < std::ssize(totals); ++column)
      results.emplace_back(in.result_at(row, column * vector_bytes), totals[column]);
  }
  out.branch(
      in.starts_afresh(),
      [&] {
        for (const auto& [place, total] : results) store(place, total);
      },
      [&] {
        for (const auto& [place, total] : results) store(place, load(place, vector) + total);
      });
  return out.finish();
}

Function dot_tile(const std::string& name, ValueType vector, int columns) {
  Builder out(name);
  const TileParameters in(out);
  const int64_t size = byte_size(vector.dtype);
  std::vector<Variable> sums;
  for (int i = 0; i < tile_rows * columns; ++i) sums.emplace_back(splat(out.number(0, vector.dtype), vector.lanes));
  const std::vector<Value> row_pointers = in.row_pointers(tile_rows);
  const Fetcher fetcher(in.lookahead, in.broadcast, in.fetch_distance);
  const auto step = [&](Value number, const Mask& mask) {
    const Value position = number * out.integer(vector.lanes * size);
    std::vector<Value> packed;
    for (int column = 0; column < columns; ++column)
      packed.push_back(load(advance(advance(in.panel, in.panel_stride * column), position), vector));
    for (int row = 0; row < tile_rows; ++row) {
      const Value elements = load(advance(row_pointers[row], position), vector, mask);
      for (int column = 0; column < columns; ++column) {
        const Variable& sum = sums[row * columns + column];
        sum.set(fma(elements, packed[column], sum.get()));
      }
    }
  };
  const Value whole_vectors = quotient(in.depth, out.integer(vector.lanes));
  out.repeat(out.integer(0), whole_vectors, [&](Value number) {
    for (int k = 0; k < vector.lanes; k += Lookahead::steps_per_turn) fetcher.take_turn(number);
    step(number, {});
  });
  const Value rest = cast(in.depth - whole_vectors * vector.lanes, DType::i32);
  out.branch(rest.like(0) < rest, [&] { step(whole_vectors, out.lane_numbers(vector.lanes, DType::i32) < rest); });
  for (int row = 0; row < tile_rows; ++row)
    for (int column = 0; column < columns; ++column) {
      const Value place = in.result_at(row, column * size);
      const Value sum = sum_of_lanes(sums[row * columns + column].get());
      store(place, sum + select(in.starts_afresh(), sum.like(0), load(place, {vector.dtype})));
    }
  return out.finish();
}

Function transposer(const std::string& name, ValueType vector) {
  Builder out(name);
  const Value from = out.parameter(pointer_type);
  const Value from_stride = out.parameter();
  const Value to = out.parameter(pointer_type);
  const Value to_stride = out.parameter();
  const Value rows = out.parameter();
  const Value columns = out.parameter();
  const Value size = out.integer(byte_size(vector.dtype));
  const auto for_blocks = [&](Value extent, FunctionRef<void(Value)> body) {
    out.repeat(out.integer(0), quotient(extent + (vector.lanes - 1), out.integer(vector.lanes)),
               [&](Value block) { body(block * vector.lanes); });
  };
  for_blocks(rows, [&](Value row) {
    for_blocks(columns, [&](Value column) {
      const Value mask = out.lane_numbers(vector.lanes, DType::i32) <
                         cast(smaller(columns - column, out.integer(vector.lanes)), DType::i32);
      std::vector<Value> block;
      for (int i = 0; i < vector.lanes; ++i)
        block.push_back(
            load(advance(advance(from, column * size), smaller(row + i, rows + -1) * from_stride), vector, mask));
      transpose_registers(block);
      Value place = advance(to, column * to_stride + row * size);
      for (Value line : block) store(std::exchange(place, advance(place, to_stride)), line);
    });
  });
  return out.finish();
}

const std::string& require_subroutine(Emitter& out, const std::string& name,
                                      FunctionRef<Function(const std::string&)> build) {
  auto [entry, is_new] = out.subroutines.try_emplace(name);
  if (is_new) entry->second = build(name);
  return entry->first;
}

ValueType vector_for(const Emitter& out, const Matrix& matrix) {
  return {matrix.buffer.dtype, out.target.lanes(matrix.buffer.dtype)};
}

/// Calls `body` with the first of the ascending `choices` that is at least `needed`.
void with_smallest_fit(Emitter& out, const Sym& needed, std::span<const int> choices, FunctionRef<void(int)> body) {
  if (choices.size() == 1) return body(choices[0]);
  out.branch(
      out.is_less(choices[0], needed), [&] { with_smallest_fit(out, needed, choices.subspan(1), body); },
      [&] { body(choices[0]); });
}

std::vector<int> possible_rows(const Sym& rows) {
  if (proves_at_most(rows, short_tile_rows)) return {short_tile_rows};
  if (const Sym rest = rows % tile_rows; rest == 0 || rest == tile_rows - 1) return {tile_rows};
  return {short_tile_rows, tile_rows};
}

std::vector<int> possible_vectors(const Sym& total, int widest) {
  std::vector<int> counts;
  for (int count = 1; count <= widest; ++count)
    if (!total.is_constant() || count == total.constant() % widest || (count == widest && total.constant() >= widest))
      counts.push_back(count);
  return counts;
}

}  // namespace

TileShapes tile_shapes(const Target& target, DType dtype, const Sym& rows, const Sym& columns) {
  return {possible_rows(rows), possible_vectors(ceil_div(columns, target.lanes(dtype)), tile_vectors(target))};
}

void multiply_panel(Emitter& out, const TileProduct& product, const Sym& columns, const TileShapes& shapes) {
  if (shapes.vectors.empty()) return;
  const ValueType vector = vector_for(out, product.result);
  with_smallest_fit(out, product.rows, shapes.rows, [&](int rows) {
    with_smallest_fit(out, ceil_div(columns, vector.lanes), shapes.vectors, [&](int vectors) {
      const auto build = [&](const std::string& name) { return panel_tile(name, vector, rows, vectors, 1); };
      const std::string name = fmt::format("fusee_tile_{}_{}x{}", name_of(vector.dtype), rows, vectors * vector.lanes);
      call_tile(out, require_subroutine(out, name, build), product);
    });
  });
}

void fold_panel(Emitter& out, const Matrix& panel, const Sym& depth, const Sym& vectors) {
  const ValueType vector = vector_for(out, panel);
  const auto place = [&](const Sym& offset) { return out.address(panel.buffer, panel.offset + offset); };
  out.loop(whole(depth / fold), [&](const Sym& step) {
    // All vectors are read first, since they may be written over.
    std::vector<Value> blocks[most_folded_vectors];
    for (int column = 0; column < most_folded_vectors; ++column)
      for (int k = 0; k < fold; ++k)
        blocks[column].push_back(
            load(place((step * fold + k) * panel.stride + min(column, vectors - 1) * vector.lanes), vector));
    for (int column = 0; column < most_folded_vectors; ++column)
      out.branch(out.is_less(column, vectors), [&] {
        transpose_registers(blocks[column]);
        for (int part = 0; part < fold; ++part)
          store(place(((step * vectors + column) * fold + part) * vector.lanes), blocks[column][part]);
      });
  });
}

void multiply_folded(Emitter& out, const TileProduct& product) {
  const ValueType vector = vector_for(out, product.result);
  const auto build = [&](const std::string& name) { return panel_tile(name, vector, tile_rows, fold, fold); };
  call_tile(out, require_subroutine(out, fmt::format("fusee_folded_tile_{}", name_of(vector.dtype)), build), product);
}

void multiply_by_dots(Emitter& out, const TileProduct& product, int columns) {
  const ValueType vector = vector_for(out, product.result);
  const auto build = [&](const std::string& name) { return dot_tile(name, vector, columns); };
  call_tile(
      out,
      require_subroutine(out, fmt::format("fusee_dots_{}_{}x{}", name_of(vector.dtype), tile_rows, columns), build),
      product);
}

void transpose(Emitter& out, const Matrix& from, const Matrix& to, const Sym& rows, const Sym& columns) {
  const ValueType vector = vector_for(out, to);
  const auto build = [&](const std::string& name) { return transposer(name, vector); };
  const int64_t size = byte_size(vector.dtype);
  out.call(require_subroutine(out, fmt::format("fusee_transpose_{}", name_of(vector.dtype)), build),
           {out.address(from.buffer, from.offset), out.value_of(from.stride * size), out.address(to.buffer, to.offset),
            out.value_of(to.stride * size), out.value_of(rows), out.value_of(columns)});
}

}  // namespace fusee::kernel
