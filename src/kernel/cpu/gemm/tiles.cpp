#include "kernel/cpu/gemm/tiles.h"

#include <fmt/core.h>

#include <limits>

#include "kernel/cpu/gemm/lookahead.h"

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
        original(out.parameter(pointer_type)),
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
      lookahead, original, fetch_distance;
};

void call_tile(Emitter& out, const std::string& name, const TileProduct& product) {
  const auto bytes = [&](const Matrix& matrix, const Sym& elements) {
    return out.value_of(elements * byte_size(matrix.buffer.dtype));
  };
  const auto stride = [&](const Matrix& matrix) { return bytes(matrix, matrix.stride); };
  const auto start = [&](const Matrix& matrix) { return out.address(matrix.buffer, matrix.offset); };
  out.call(name,
           {start(product.broadcast), stride(product.broadcast), start(product.panel), stride(product.panel),
            out.value_of(product.depth), bytes(product.broadcast, product.depth_stride), start(product.result),
            stride(product.result), out.value_of(product.rows), out.value_of(product.continues), product.lookahead,
            start(product.original.value_or(product.broadcast)), out.value_of(product.fetch_distance)});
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

/// As Intel's manual describes the instruction: the upper pair first, and subnormals as zero.
Value emulated_dot_pairs(Value a, Value b, Value sums) {
  const auto flushed = [](Value x) {
    return select(arithmetic(Prim::abs, x) < x.like(std::numeric_limits<float>::min()), x * 0, x);
  };
  const auto upper = [&](Value pair) { return flushed(bitcast(pair & pair.like(-0x10000), DType::f32)); };
  return flushed(fma(upper(a << 16), upper(b << 16), flushed(fma(upper(a), upper(b), flushed(sums)))));
}

/// What a tile loads from its panel, and how it adds products to its sums.
struct Factors {
  DType panel = DType::f32;
  Value (*multiply_add)(Value, Value, Value) = fma;

  DType in_registers() const { return compute_type(panel); }
};

Factors factors_for(const Emitter& out, const Matrix& panel) {
  if (panel.buffer.dtype != DType::i32) return {panel.buffer.dtype};
  return {DType::i32, out.target.bf16_pairs == Target::Bf16Pairs::native ? dot_pairs : emulated_dot_pairs};
}

/// Each step covers `depth_per_step` values of k: 1, or `fold`.
Function panel_tile(const std::string& name, ValueType vector, Factors factors, int rows, int vectors,
                    int depth_per_step) {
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
    for (int column = 0; column < vectors; ++column) {
      const Value place = advance(panel.get(), byte_size(factors.panel) * column * vector.lanes);
      columns.push_back(cast(load(place, {factors.panel, vector.lanes}), factors.in_registers()));
    }
    for (int row = 0; row < rows; ++row) {
      const Value element = load_repeated(advance(row_pointers[row], position.get()),
                                          {factors.in_registers(), vector.lanes}, depth_per_step);
      for (int column = 0; column < vectors; ++column)
        sum(row, column, bank).set(factors.multiply_add(element, columns[column], sum(row, column, bank).get()));
    }
    panel.set(advance(panel.get(), in.panel_stride));
    position.set(position.get() + depth_stride);
  };
  const Fetcher fetcher(in.lookahead, in.original, in.fetch_distance);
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

Function dot_tile(const std::string& name, ValueType vector, DType stored, int columns) {
  Builder out(name);
  const TileParameters in(out);
  const int64_t size = byte_size(vector.dtype);
  std::vector<Variable> sums;
  for (int i = 0; i < tile_rows * columns; ++i) sums.emplace_back(splat(out.number(0, vector.dtype), vector.lanes));
  const std::vector<Value> row_pointers = in.row_pointers(tile_rows);
  const Fetcher fetcher(in.lookahead, in.original, in.fetch_distance);
  const auto step = [&](Value number, const Mask& mask) {
    const Value position = number * out.integer(vector.lanes * size);
    std::vector<Value> packed;
    for (int column = 0; column < columns; ++column)
      packed.push_back(load(advance(advance(in.panel, in.panel_stride * column), position), vector));
    const Value stored_position = number * out.integer(vector.lanes * byte_size(stored));
    for (int row = 0; row < tile_rows; ++row) {
      const Value elements =
          cast(load(advance(row_pointers[row], stored_position), {stored, vector.lanes}, mask), vector.dtype);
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

Function transposer(const std::string& name, ValueType vector, DType stored) {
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
      const auto turn = [&](const Mask& active) {
        const Value first = advance(from, column * out.integer(byte_size(stored)));
        std::vector<Value> block;
        for (int i = 0; i < vector.lanes; ++i)
          block.push_back(
              cast(load(advance(first, smaller(row + i, rows + -1) * from_stride), {stored, vector.lanes}, active),
                   vector.dtype));
        transpose_registers(block);
        Value place = advance(to, column * to_stride + row * size);
        for (Value line : block) store(std::exchange(place, advance(place, to_stride)), line);
      };
      // Without AVX-512, a masked load of narrow elements is one load for each.
      if (stored == vector.dtype || vector.lanes == 16) return turn(mask);
      out.branch(columns - column < out.integer(vector.lanes), [&] { turn(mask); }, [&] { turn({}); });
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

Value add_pairs(const Target& target, Value a, Value b, Value sums) {
  return target.bf16_pairs == Target::Bf16Pairs::native ? dot_pairs(a, b, sums) : emulated_dot_pairs(a, b, sums);
}

TileShapes tile_shapes(const Target& target, DType dtype, const Sym& rows, const Sym& columns) {
  return {possible_rows(rows), possible_vectors(ceil_div(columns, target.lanes(dtype)), tile_vectors(target))};
}

void multiply_panel(Emitter& out, const TileProduct& product, const Sym& columns, const TileShapes& shapes) {
  if (shapes.vectors.empty()) return;
  const ValueType vector = vector_for(out, product.result);
  const Factors factors = factors_for(out, product.panel);
  with_smallest_fit(out, product.rows, shapes.rows, [&](int rows) {
    with_smallest_fit(out, ceil_div(columns, vector.lanes), shapes.vectors, [&](int vectors) {
      const auto build = [&](const std::string& name) { return panel_tile(name, vector, factors, rows, vectors, 1); };
      const std::string name = fmt::format("fusee_tile_{}_{}x{}", name_of(factors.panel), rows, vectors * vector.lanes);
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
  const auto build = [&](const std::string& name) {
    return panel_tile(name, vector, {vector.dtype}, tile_rows, fold, fold);
  };
  call_tile(out, require_subroutine(out, fmt::format("fusee_folded_tile_{}", name_of(vector.dtype)), build), product);
}

void multiply_by_dots(Emitter& out, const TileProduct& product, int columns) {
  const ValueType vector = vector_for(out, product.result);
  const DType stored = product.broadcast.buffer.dtype;
  const auto build = [&](const std::string& name) { return dot_tile(name, vector, stored, columns); };
  call_tile(out,
            require_subroutine(out, fmt::format("fusee_dots_{}_{}x{}", name_of(stored), tile_rows, columns), build),
            product);
}

void transpose(Emitter& out, const Matrix& from, const Matrix& to, const Sym& rows, const Sym& columns) {
  const ValueType vector = vector_for(out, to);
  const DType stored = vector.dtype == DType::f32 ? from.buffer.dtype : vector.dtype;
  const auto build = [&](const std::string& name) { return transposer(name, vector, stored); };
  const int64_t size = byte_size(vector.dtype);
  out.call(
      require_subroutine(out, fmt::format("fusee_transpose_{}", name_of(stored)), build),
      {out.address(from.buffer, from.offset), out.value_of(from.stride * byte_size(from.buffer.dtype)),
       out.address(to.buffer, to.offset), out.value_of(to.stride * size), out.value_of(rows), out.value_of(columns)});
}

}  // namespace fusee::kernel
