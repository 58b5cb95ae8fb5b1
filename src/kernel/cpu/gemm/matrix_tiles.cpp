#include "kernel/cpu/gemm/matrix_tiles.h"

#include "kernel/cpu/gemm/integer_tiles.h"

namespace fusee::kernel {
namespace {

constexpr int register_rows = 16;
constexpr int64_t row_bytes = 64;
constexpr int lanes = 16;
/// A panel is two registers wide.
constexpr int64_t panel_row_bytes = 2 * row_bytes;
constexpr int64_t group_bytes = register_rows * panel_row_bytes;
/// The registers before these hold 2 x 2 sums.
constexpr int first_of_cells = 4;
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

  void multiply(int sums, int cells, int weights) const {
    if (rows_.empty()) return matrix(out_, "tdpbf16ps", {sums, cells, weights});
    out_.repeat(out_.integer(0), out_.integer(register_rows), [&](Value pair) {
      Value columns = row(weights, 0).get();
      for (int i = 1; i < register_rows; ++i)
        columns = select(equal(pair, pair.like(i)), row(weights, i).get(), columns);
      for (int i = 0; i < register_rows; ++i) {
        const Value x = splat(extract(row(cells, i).get(), pair), lanes);
        row(sums, i).set(bitcast(add_pairs(target_, x, columns, bitcast(row(sums, i).get(), DType::f32)), DType::i32));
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

Value as_halves(Value words) {
  return words.builder->emit({.op = Op::bitcast, .type = {DType::i16, 2 * words.lanes()}, .operands = {words.id}});
}

void emit_widener(Builder& out, const WeightFormat& format) {
  const Value words = out.parameter(pointer_type);
  const Value scales = out.parameter(pointer_type);
  const Value groups = out.parameter();
  const Value to = out.parameter(pointer_type);
  // In bits 8 to 15 of this number, a code is added to it. Its products with a scale are exact.
  constexpr int offset = 1 << 15;
  constexpr int offset_bits = 0x47000000;
  constexpr int quads = WeightFormat::group / 4;
  out.repeat(out.integer(0), groups, [&](Value number) {
    const Value own_scales = advance(scales, number * out.integer(lanes * byte_size(DType::bf16)));
    prefetch(advance(own_scales, groups * out.integer(2 * byte_size(DType::bf16) * lanes)), 2);
    const Value scale = cast(load(own_scales, {DType::bf16, lanes}), DType::f32);
    const Value bias = scale * -(offset + format.zero);
    const Value own_words = advance(words, number * out.integer(format.bits * row_bytes));
    const Value rows = advance(to, number * out.integer(group_bytes));
    for (int quad = 0; quad < quads; ++quad) {
      const Value codes = load_codes(format, own_words, lanes, quad);
      const auto rounded = [&](int byte) {
        const Value moved = byte == 0 ? codes << 8 : codes >> (8 * byte - 8);
        const Value code = bitcast((moved & moved.like(0xff00)) | moved.like(offset_bits), DType::f32);
        return bitcast(fma(code, scale, bias), DType::i32) + 0x8000;
      };
      for (int pair = 0; pair < 2; ++pair) {
        std::vector<int> upper_halves;
        for (int lane = 0; lane < lanes; ++lane)
          upper_halves.insert(upper_halves.end(), {2 * lane + 1, 2 * (lanes + lane) + 1});
        store(advance(rows, (2 * quad + pair) * panel_row_bytes),
              shuffle(as_halves(rounded(2 * pair)), as_halves(rounded(2 * pair + 1)), upper_halves));
      }
    }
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
  const int halves = kernel.rows / register_rows;
  const auto place_of = [&](int sum) { return in.sums_at(sum / 2 * register_rows, sum % 2 * row_bytes); };
  const PrefetchTurns prefetching(in.prefetcher, kernel.rows * kernel.vectors * WeightFormat::group / depth_per_turn,
                                  kernel.bursts, true);
  out.branch(
      equal(in.continues, out.integer(0)),
      [&] {
        for (int sum = 0; sum < 2 * halves; ++sum) tiles.clear(sum);
      },
      [&] {
        for (int sum = 0; sum < 2 * halves; ++sum) tiles.read(sum, place_of(sum), in.sums_stride);
      });
  out.repeat(out.integer(0), quotient(in.depth, out.integer(WeightFormat::group)), [&](Value number) {
    const Value cells = advance(in.rows, number * out.integer(kernel.cell_rows * row_bytes));
    const Value words = advance(in.panel, number * out.integer(group_bytes));
    for (int half = 0; half < halves; ++half) {
      tiles.read(first_of_cells + half, advance(cells, half * register_rows * row_bytes), out.integer(row_bytes), true);
      for (int side = 0; side < 2; ++side) {
        if (half == 0)
          tiles.read(first_of_weights + side, advance(words, side * row_bytes), out.integer(panel_row_bytes));
        tiles.multiply(2 * half + side, first_of_cells + half, first_of_weights + side);
      }
    }
    prefetching.take(number);
  });
  prefetching.finish();
  for (int sum = 0; sum < 2 * halves; ++sum) tiles.write(sum, place_of(sum), in.sums_stride);
}

void widen_panel(Emitter& out, const WeightFormat& format, Value words, Value scales, int64_t groups, Value to) {
  out.call_subroutine(fmt::format("fusee_widen_{}", format.name), [&](Builder& own) { emit_widener(own, format); },
                      {words, scales, out.integer(groups), to});
}

}  // namespace fusee::kernel
