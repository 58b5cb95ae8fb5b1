#include "kernel/cpu/gemm/integer_tiles.h"

#include <algorithm>

namespace fusee::kernel {
namespace {

using ByteDots = Target::ByteDots;

constexpr int group = WeightFormat::group;
constexpr int64_t word_bytes = 4;
/// Adding this rounds an f32 to a whole number, which is then in the low bits.
constexpr double rounder = 3 << 22;

/// Without VNNI, x86 adds pairs of products in 16 bits, which a weight of 8 bits leaves 7 of.
int largest_activation(const WeightFormat& format, const Target& target) {
  return target.byte_dots == ByteDots::pairs && format.bits == 8 ? 63 : 127;
}

/// Arm multiplies bytes that both have a sign, so there a weight of 8 bits loses its zero before the product.
bool has_signed_weights(const WeightFormat& format, const Target& target) {
  return target.byte_dots == ByteDots::signed_quads && format.bits == 8;
}

Value fold_lanes(Value vector, FunctionRef<Value(Value, Value)> combine) {
  return vector.lanes() == 1 ? vector : fold_lanes(combine(half_of(vector, 0), half_of(vector, 1)), combine);
}

Value byte_of(Value word, int number, bool is_signed) {
  return is_signed ? (word << (24 - 8 * number)) >> 24 : (word >> (8 * number)) & word.like(0xff);
}

/// The sum over a group of each weight's code times its activation. Each value holds four of them in a lane.
Value group_product(const WeightFormat& format, const Target& target, const std::vector<Value>& weights,
                    const std::vector<Value>& activations) {
  Value total = splat(weights[0].like(0), weights[0].lanes());
  const ByteDots kind = target.byte_dots;
  if (kind == ByteDots::pairs) {
    // So many sums of pairs fit in 16 bits.
    const size_t run = INT16_MAX / (2 * ((1 << format.bits) - 1) * largest_activation(format, target));
    for (size_t first = 0; first < weights.size(); first += run) {
      Value pairs = byte_pairs(weights[first], activations[first]);
      for (size_t i = first + 1; i < std::min(first + run, weights.size()); ++i)
        pairs = pairs + byte_pairs(weights[i], activations[i]);
      total = first == 0 ? sum_of_pairs(pairs) : total + sum_of_pairs(pairs);
    }
    return total;
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    if (kind != ByteDots::none) total = dot_bytes(weights[i], activations[i], total, kind == ByteDots::signed_quads);
    for (int byte = 0; kind == ByteDots::none && byte < word_bytes; ++byte)
      total = total + byte_of(weights[i], byte, false) * byte_of(activations[i], byte, true);
  }
  return total;
}

}  // namespace

void quantize_cell(const WeightFormat& format, const Target& target, Value cell, Value activations) {
  activations = cast(activations, DType::f32);
  // As integers, magnitudes keep their order, and NaN is the largest: through the scale it reaches the result.
  const Value magnitudes = bitcast(activations, DType::i32) & cell.builder->integer(INT32_MAX, DType::i32);
  const Value largest = bitcast(fold_lanes(magnitudes, [](Value a, Value b) { return larger(a, b); }), DType::f32);
  const Value scale = larger(largest, largest.like(0x1p-100)) * (1.0 / largest_activation(format, target));
  const Value shifted = fma(activations, scale.like(1) / scale, scale.like(rounder));
  store(cell, cast(bitcast(shifted, DType::i32), DType::i8));
  store(advance(cell, group), scale);
  const int zero = has_signed_weights(format, target) ? 0 : format.zero;
  store(advance(cell, group + word_bytes), sum_of_lanes(shifted + -rounder) * scale * -zero);
}

Value load_codes(const WeightFormat& format, Value words, int lanes, int quad) {
  const auto word = [&](int number) { return load(advance(words, word_bytes * number * lanes), {DType::i32, lanes}); };
  if (format.bits == 8) return word(quad);
  std::optional<Value> codes;
  for (const BitPlane& plane : format.planes()) {
    const Value fields = word(plane.first + 4 * quad / plane.per_word());
    const int shift = plane.shift_of(4 * quad % plane.per_word()) - plane.first;
    const Value bits = (shift < 0 ? fields << -shift : fields >> shift) &
                       fields.like(0x01010101 * (((1 << plane.bits) - 1) << plane.first));
    codes = codes ? *codes | bits : bits;
  }
  return *codes;
}

void emit_integer_tile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  const WeightFormat& format = *kernel.format;
  const int lanes = target.lanes();
  std::vector<Variable> sums;
  while (std::ssize(sums) < kernel.rows) sums.emplace_back(splat(out.number(0, DType::f32), lanes));
  const PrefetchTurns prefetching(in.prefetcher, kernel.rows * group / depth_per_turn, kernel.bursts, kernel.rows > 2);
  const Value groups = quotient(in.depth, out.integer(group));
  const Value scale_bytes = out.integer(lanes * byte_size(DType::bf16));
  // The scales are fetched as far ahead as their words: a panel, and the stream's lead.
  const Value scales_ahead = groups * scale_bytes + out.integer(stream_lead / 2 / format.bits);
  const Variable cells(in.rows);
  const Variable words(in.panel);
  const Variable scales(in.scales);
  out.repeat(out.integer(0), groups, [&](Value number) {
    prefetching.take(number);
    prefetch(advance(scales.get(), scales_ahead), 2);
    std::vector<Value> weights;
    for (int quad = 0; quad < group / word_bytes; ++quad) {
      const Value codes = load_codes(format, words.get(), lanes, quad);
      weights.push_back(has_signed_weights(format, target) ? codes ^ codes.like(~0x7f7f7f7f) : codes);
    }
    const Value scale = cast(load(scales.get(), {DType::bf16, lanes}), DType::f32);
    for (int row = 0; row < kernel.rows; ++row) {
      const Value cell = advance(cells.get(), row * kernel.cell_bytes());
      std::vector<Value> activations;
      for (int64_t k = 0; k < group; k += word_bytes) activations.push_back(load(advance(cell, k), {DType::i32}));
      const Value products =
          fma(cast(group_product(format, target, weights, activations), DType::f32),
              load(advance(cell, group), {DType::f32}), load(advance(cell, group + word_bytes), {DType::f32}));
      sums[row].set(fma(products, scale, sums[row].get()));
    }
    cells.set(advance(cells.get(), kernel.cell_rows * kernel.cell_bytes()));
    words.set(advance(words.get(), word_bytes * format.bits * lanes));
    scales.set(advance(scales.get(), scale_bytes));
  });
  prefetching.finish();
  for (int row = 0; row < kernel.rows; ++row) store(in.sums_at(row, 0), sums[row].get());
}

}  // namespace fusee::kernel
