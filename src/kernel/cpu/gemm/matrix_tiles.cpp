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
  // Palette 1, then from byte 16 on each register's bytes in a row, and from byte 48 on its rows.
  constexpr int64_t shapes[] = {1, 0, 0x0040004000400040, 0x0040004000400040, 0, 0, 0x1010101010101010, 0};
  const Buffer settings = out.scratch(DType::i64, std::ssize(shapes));
  for (int word = 0; word < std::ssize(shapes); ++word) store(out.address(settings, word), out.integer(shapes[word]));
  matrix(out, "ldtilecfg", {}, {settings.base});
  body();
  matrix(out, "tilerelease", {});
}

void emit_matrix_tile(Builder& out, const Target& /*target*/, const Microkernel& kernel, const TileArguments& in) {
  const int halves = kernel.rows / register_rows;
  const PrefetchTurns prefetching(in.prefetcher, kernel.rows * kernel.vectors * WeightFormat::group / depth_per_turn,
                                  kernel.bursts, true);
  for (int sum = 0; sum < 2 * halves; ++sum) matrix(out, "tilezero", {sum});
  out.repeat(out.integer(0), quotient(in.depth, out.integer(WeightFormat::group)), [&](Value number) {
    const Value cells = advance(in.rows, number * out.integer(kernel.cell_rows * row_bytes));
    const Value words = advance(in.panel, number * out.integer(group_bytes));
    for (int half = 0; half < halves; ++half) {
      // The hint keeps them from pushing the panel out of level 1.
      matrix(out, "tileloaddt164", {first_of_cells + half},
             {advance(cells, half * register_rows * row_bytes), out.integer(row_bytes)});
      for (int side = 0; side < 2; ++side) {
        if (half == 0)
          matrix(out, "tileloadd64", {first_of_weights + side},
                 {advance(words, side * row_bytes), out.integer(panel_row_bytes)});
        matrix(out, "tdpbf16ps", {2 * half + side, first_of_cells + half, first_of_weights + side});
      }
    }
    prefetching.take(number);
  });
  prefetching.finish();
  for (int sum = 0; sum < 2 * halves; ++sum)
    matrix(out, "tilestored64", {sum}, {in.sums_at(sum / 2 * register_rows, sum % 2 * row_bytes), in.sums_stride});
}

void widen_panel(Emitter& out, const WeightFormat& format, Value words, Value scales, int64_t groups, Value to) {
  out.call_subroutine(fmt::format("fusee_widen_{}", format.name), [&](Builder& own) { emit_widener(own, format); },
                      {words, scales, out.integer(groups), to});
}

}  // namespace fusee::kernel
