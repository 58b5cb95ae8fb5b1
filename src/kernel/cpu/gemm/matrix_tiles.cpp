#include "kernel/cpu/gemm/matrix_tiles.h"

#include "kernel/cpu/gemm/integer_tiles.h"

namespace fusee::kernel {
namespace {

constexpr int register_rows = 16;
constexpr int64_t row_bytes = 64;
constexpr int lanes = 16;
/// A panel is two registers wide.
constexpr int64_t panel_row_bytes = 2 * row_bytes;
constexpr int64_t step_bytes = register_rows * panel_row_bytes;
/// The registers before these hold 2 x 2 sums.
constexpr int first_of_rows = 4;
constexpr int first_of_weights = 6;

void matrix(Builder& out, const char* name, std::vector<int> registers, const std::vector<Value>& operands = {}) {
  Instruction instruction{.op = Op::matrix, .name = name, .picks = std::move(registers)};
  for (const Value operand : operands) instruction.operands.push_back(operand.id);
  out.emit(std::move(instruction));
}

bool is_emulated(const Target& target) { return target.bf16_pairs == Target::Bf16Pairs::emulated; }

/// The unit's eight registers, or vectors that stand in for them where it is emulated.
class TileRegisters {
 public:
  TileRegisters(Builder& out, const Target& target) : out_(out), target_(target) {
    constexpr int count = 8;
    for (int i = 0; is_emulated(target) && i < count * register_rows; ++i) rows_.emplace_back(zeros());
  }

  void clear(int tile) const {
    if (rows_.empty()) return matrix(out_, "tilezero", {tile});
    for (int i = 0; i < register_rows; ++i) row(tile, i).set(zeros());
  }

  /// With `is_read_once`, the lines do not push others out of level 1.
  void read(int tile, Value pointer, Value stride, bool is_read_once = false) const {
    if (rows_.empty()) return matrix(out_, is_read_once ? "tileloaddt164" : "tileloadd64", {tile}, {pointer, stride});
    for (int i = 0; i < register_rows; ++i) row(tile, i).set(load(advance(pointer, stride * i), {DType::i32, lanes}));
  }

  void write(int tile, Value pointer, Value stride) const {
    if (rows_.empty()) return matrix(out_, "tilestored64", {tile}, {pointer, stride});
    for (int i = 0; i < register_rows; ++i) store(advance(pointer, stride * i), row(tile, i).get());
  }

  /// Of bytes, the weights' have a sign if the rows' have none, and the other way round.
  void multiply(int sums, int rows, int weights, const Microkernel& kernel) const {
    const bool of_bytes = kernel.row_dtype != DType::bf16;
    const bool are_unsigned = has_unsigned_rows(kernel);
    if (rows_.empty())
      return matrix(out_, !of_bytes ? "tdpbf16ps" : are_unsigned ? "tdpbusd" : "tdpbsud", {sums, rows, weights});
    out_.repeat(out_.integer(0), out_.integer(register_rows), [&](Value pair) {
      Value columns = row(weights, 0).get();
      for (int i = 1; i < register_rows; ++i)
        columns = select(equal(pair, pair.like(i)), row(weights, i).get(), columns);
      for (int i = 0; i < register_rows; ++i) {
        const Value x = splat(extract(row(rows, i).get(), pair), lanes);
        const Value before = row(sums, i).get();
        row(sums, i).set(of_bytes ? emulated_dot_bytes(are_unsigned ? x : columns, are_unsigned ? columns : x, before)
                                  : bitcast(add_pairs(target_, x, columns, bitcast(before, DType::f32)), DType::i32));
      }
    });
  }

 private:
  Value zeros() const { return splat(out_.integer(0, DType::i32), lanes); }
  const Variable& row(int tile, int number) const { return rows_[tile * register_rows + number]; }

  Builder& out_;
  const Target& target_;
  std::vector<Variable> rows_;
};

/// Adds the products of 64 bytes of each row to the registers of sums.
void multiply_step(const TileRegisters& tiles, const Microkernel& kernel, Value rows, Value row_stride, Value words) {
  for (int half = 0; half < kernel.rows / register_rows; ++half) {
    tiles.read(first_of_rows + half, advance(rows, row_stride * (half * register_rows)), row_stride, true);
    for (int side = 0; side < 2; ++side) {
      if (half == 0)
        tiles.read(first_of_weights + side, advance(words, side * row_bytes), row_stride.like(panel_row_bytes));
      tiles.multiply(2 * half + side, first_of_rows + half, first_of_weights + side, kernel);
    }
  }
}

Value place_of(const TileArguments& in, int sum, int first_row = 0) {
  return in.sums_at(first_row + sum / 2 * register_rows, sum % 2 * row_bytes);
}

/// For bf16 and for plain bytes, whose sums stay in the unit over the whole depth.
void emit_plain_tile(Builder& out, const TileRegisters& tiles, const Microkernel& kernel, const TileArguments& in,
                     const PrefetchTurns& prefetching) {
  const int sums = 2 * kernel.rows / register_rows;
  out.branch(
      equal(in.continues, out.integer(0)),
      [&] {
        for (int sum = 0; sum < sums; ++sum) tiles.clear(sum);
      },
      [&] {
        for (int sum = 0; sum < sums; ++sum) tiles.read(sum, place_of(in, sum), in.sums_stride);
      });
  const int64_t per_step = row_bytes / byte_size(kernel.row_dtype);
  const int64_t groups = per_step / WeightFormat::group;
  out.repeat(out.integer(0), quotient(in.depth, out.integer(per_step)), [&](Value number) {
    multiply_step(tiles, kernel, advance(in.rows, number * (std::max(kernel.interleaved_rows, 1) * row_bytes)),
                  kernel.interleaved_rows > 0 ? out.integer(row_bytes) : in.row_stride,
                  advance(in.panel, number * step_bytes));
    for (int64_t group = 0; group < groups; ++group) prefetching.take(number * groups + group);
  });
  for (int sum = 0; sum < sums; ++sum) tiles.write(sum, place_of(in, sum), in.sums_stride);
}

/// After each cell its integers leave the unit, through the place of the next tile's sums. They are scaled as the
/// vector tiles scale them, so that the number of rows changes no bit.
void emit_byte_tile(Builder& out, const TileRegisters& tiles, const Microkernel& kernel, const TileArguments& in,
                    const PrefetchTurns& prefetching) {
  const int sums = 2 * kernel.rows / register_rows;
  const Value steps = quotient(in.cell, out.integer(row_bytes));
  out.repeat(out.integer(0), quotient(in.depth, in.cell), [&](Value cell) {
    const Value bytes = advance(in.rows, cell * (in.cell + 8));
    for (int sum = 0; sum < sums; ++sum) tiles.clear(sum);
    out.repeat(out.integer(0), steps, [&](Value step) {
      const Value number = cell * steps + step;
      multiply_step(tiles, kernel, advance(bytes, step * row_bytes), in.row_stride,
                    advance(in.panel, number * step_bytes));
      for (int group = 0; group < 2; ++group) prefetching.take(number * 2 + group);
    });
    for (int sum = 0; sum < sums; ++sum) tiles.write(sum, place_of(in, sum, kernel.rows), in.sums_stride);
    const auto add_all = [&](bool is_first) {
      const std::optional<Value> scales[] = {load_cell_scales(*kernel.format, in.scales, cell, 0, lanes),
                                             load_cell_scales(*kernel.format, in.scales, cell, lanes, lanes)};
      out.repeat(out.integer(0), smaller(in.row_count, out.integer(kernel.rows)), [&](Value row) {
        const Value trailer = advance(bytes, row * in.row_stride + in.cell);
        for (int side = 0; side < 2; ++side) {
          const Value place = advance(in.sums, row * in.sums_stride + side * row_bytes);
          Value integers = load(advance(place, in.sums_stride * kernel.rows), {DType::i32, lanes});
          if (!kernel.format->has_sign()) integers = integers + load(advance(trailer, 4), {DType::i32});
          CellProduct{place, integers, load(trailer, {DType::f32}), scales[side]}.add(is_first);
        }
      });
    };
    out.branch(equal(cell, cell.like(0)), [&] { add_all(true); }, [&] { add_all(false); });
  });
}

}  // namespace

void with_matrix_unit(Emitter& out, FunctionRef<void()> body) {
  if (is_emulated(out.target)) return body();
  // Palette 1, then from byte 16 on each register's bytes in a row, and from byte 48 on its rows.
  constexpr int64_t shapes[] = {1, 0, 0x0040004000400040, 0x0040004000400040, 0, 0, 0x1010101010101010, 0};
  const Buffer settings = out.scratch(DType::i64, std::ssize(shapes));
  for (int word = 0; word < std::ssize(shapes); ++word) store(out.address(settings, word), out.integer(shapes[word]));
  matrix(out, "ldtilecfg", {}, {settings.base});
  body();
  matrix(out, "tilerelease", {});
}

void emit_matrix_tile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  const TileRegisters tiles(out, target);
  const PrefetchTurns prefetching(in.prefetcher, kernel.rows * kernel.vectors * WeightFormat::group / depth_per_turn,
                                  kernel.bursts, true);
  (kernel.cell > 0 ? emit_byte_tile : emit_plain_tile)(out, tiles, kernel, in, prefetching);
  prefetching.finish();
}

}  // namespace fusee::kernel
