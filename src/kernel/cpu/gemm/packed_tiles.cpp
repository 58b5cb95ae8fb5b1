#include "kernel/cpu/gemm/packed_tiles.h"

#include <algorithm>

#include "kernel/cpu/gemm/tiles.h"
#include "kernel/cpu/gemm/weight_stream.h"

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

class Tile {
 public:
  Tile(const std::string& name, const PackedTiles& tiles, int height)
      : out_(name),
        tiles_(tiles),
        format_(tiles.format),
        height_(height),
        lanes_(tiles.target.lanes()),
        vectors_(tiles.width / lanes_),
        // Two FMA units with a latency of 4 need 8 independent sums.
        banks_(format_.is_integer() ? 1 : std::max(4 / height, 1)),
        in_(PackedProduct::parameters_of(out_)),
        cells_(in_.cells),
        words_(in_.panel.words),
        cursor_(in_.cursor) {
    for (int i = 0; i < banks_ * height * vectors_; ++i) sums_.emplace_back(splat(out_.number(0, DType::f32), lanes_));
  }

  Function build() {
    out_.repeat(out_.integer(0), in_.groups, [&](Value number) {
      format_.is_integer() ? multiply_integers(number) : multiply_reals();
      cells_.set(advance(cells_.get(), tiles_.heights.back() * tiles_.cell_bytes));
    });
    for (int row = 0; row < height_; ++row)
      for (int vector = 0; vector < vectors_; ++vector) {
        Value total = sum(row, vector).get();
        for (int bank = 1; bank < banks_; ++bank) total = total + sum(row, vector, bank).get();
        const int64_t offset = word_bytes * vector * lanes_;
        if (format_.name == "fp8") total = total * load(advance(in_.panel.scales, offset), {DType::f32, lanes_});
        store(advance(advance(in_.result, in_.result_stride * row), offset), total);
      }
    return out_.finish();
  }

 private:
  const Variable& sum(int row, int vector, int bank = 0) const {
    return sums_[(bank * height_ + row) * vectors_ + vector];
  }

  Value word(int number, int vector) const {
    return load(advance(words_.get(), word_bytes * (number * tiles_.width + vector * lanes_)), {DType::i32, lanes_});
  }

  void pass_words(int count) {
    const int64_t bytes = word_bytes * count * tiles_.width;
    // A request for a line that is already on its way still holds one of the core's few fill buffers.
    fetch_bursts(in_.ahead.words, cursor_.get(),
                 ceil_div(bytes, burst_bytes * (tiles_.are_several ? 2 : 1)).constant());
    cursor_.set(cursor_.get() + quotient(in_.pace * out_.integer(bytes), out_.integer(line_bytes)));
    words_.set(advance(words_.get(), bytes));
  }

  Value real_in(Value word, int field) const {
    if (format_.bits == 32) return bitcast(word, DType::f32);
    if (format_.bits == 16) return bitcast(field == 0 ? word << 16 : word & word.like(-0x10000), DType::f32);
    // The sign stays, and the rest moves to the low end of an f32's exponent. No code is subnormal, which would be
    // slow.
    return bitcast(((word << (24 - 8 * field)) >> 4) & word.like(INT32_MIN + 0x07f00000), DType::f32) * 0x1p120;
  }

  void multiply_reals() {
    const bool in_pairs = tiles_.cell_dtype == DType::bf16;
    const int per_word = in_pairs ? 1 : format_.planes()[0].per_word();
    constexpr int steps = 4;
    out_.repeat(out_.integer(0), out_.integer(tiles_.cell_bytes / word_bytes / steps), [&](Value turn) {
      const Value cells = advance(cells_.get(), turn * (steps * word_bytes));
      for (int step = 0; step < steps; ++step) {
        std::vector<Value> weights;
        for (int vector = 0; vector < vectors_; ++vector)
          weights.push_back(in_pairs ? word(step, vector) : real_in(word(step / per_word, vector), step % per_word));
        for (int row = 0; row < height_; ++row) {
          const Value x = load(advance(cells, row * tiles_.cell_bytes + step * word_bytes), {weights[0].dtype()});
          for (int vector = 0; vector < vectors_; ++vector) {
            const Variable& total = sum(row, vector, step % banks_);
            total.set(in_pairs ? add_pairs(tiles_.target, splat(x, lanes_), weights[vector], total.get())
                               : fma(x, weights[vector], total.get()));
          }
        }
      }
      pass_words(steps / per_word);
    });
  }

  /// The sum over a group of each weight's code times its activation. Each value holds four of them in a lane.
  Value dot(const std::vector<Value>& weights, const std::vector<Value>& activations) {
    Value total = splat(out_.integer(0, DType::i32), lanes_);
    const ByteDots kind = tiles_.target.byte_dots;
    if (kind == ByteDots::pairs) {
      // So many sums of pairs fit in 16 bits.
      const size_t run = INT16_MAX / (2 * ((1 << format_.bits) - 1) * largest_activation(format_, tiles_.target));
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

  void multiply_integers(Value number) {
    std::vector<Value> weights;
    for (int quad = 0; quad < group / word_bytes; ++quad) {
      const Value codes = load_codes(format_, words_.get(), lanes_, quad);
      weights.push_back(has_signed_weights(format_, tiles_.target) ? codes ^ codes.like(~0x7f7f7f7f) : codes);
    }
    pass_words(format_.bits);
    const Value offset = number * (2 * lanes_);
    prefetch(advance(in_.ahead.scales, offset), 2);
    const Value scale = cast(load(advance(in_.panel.scales, offset), {DType::bf16, lanes_}), DType::f32);
    for (int row = 0; row < height_; ++row) {
      const Value cell = advance(cells_.get(), row * tiles_.cell_bytes);
      std::vector<Value> activations;
      for (int64_t k = 0; k < group; k += word_bytes) activations.push_back(load(advance(cell, k), {DType::i32}));
      const Value products = fma(cast(dot(weights, activations), DType::f32), load(advance(cell, group), {DType::f32}),
                                 load(advance(cell, group + word_bytes), {DType::f32}));
      sum(row, 0).set(fma(products, scale, sum(row, 0).get()));
    }
  }

  Builder out_;
  const PackedTiles& tiles_;
  const WeightFormat& format_;
  const int height_;
  const int lanes_;
  const int vectors_;
  const int banks_;
  const PackedProduct in_;
  const Variable cells_;
  const Variable words_;
  const Variable cursor_;
  std::vector<Variable> sums_;
};

}  // namespace

PackedTiles::PackedTiles(const WeightFormat& format, const Target& target, const Sym& rows, const Knobs& knobs)
    : format(format), target(target), width(format.width(target.lanes())) {
  const bool in_pairs = format.bits == 16 && target.bf16_pairs != Target::Bf16Pairs::none;
  cell_dtype = format.is_integer() ? DType::i8 : in_pairs ? DType::bf16 : DType::f32;
  cell_bytes = group * byte_size(cell_dtype) + (format.is_integer() ? 2 * word_bytes : 0);
  // Beside the sums, the registers hold a group's 8 vectors of integers, or 2 words and what they are widened to.
  const bool has_32 = target.vector_registers == 32;
  const int most = format.is_integer() ? (has_32 ? 16 : 4) : format.bits == 32 ? (has_32 ? 14 : 6) : has_32 ? 12 : 5;
  // Tiles of one height, or nearly: a low one would wait for its loads.
  const auto even = [&](int limit) {
    return rows.is_constant() ? ceil_div(rows, max(ceil_div(rows, limit), 1)).constant() : limit;
  };
  const int usual = rows.is_constant() || format.is_integer() ? most : std::min(most, 12);
  const auto tallest = static_cast<int>(std::max<int64_t>(
      knobs.pick("height", even(usual), {even(most), even(most * 7 / 8), even(most * 3 / 4), even(most * 5 / 8)}), 1));
  are_several = proves_at_most(tallest + 1, rows);
  if (proves_at_most(rows, tallest) && rows.is_constant()) {
    heights = {std::max(static_cast<int>(rows.constant()), 1)};
  } else if (rows.is_constant()) {
    if (const int64_t rest = rows.constant() % tallest; rest != 0) heights.push_back(static_cast<int>(rest));
    heights.push_back(tallest);
  } else {
    for (int height = 1; height < tallest; height *= 2) heights.push_back(height);
    heights.push_back(tallest);
  }
}

PackedTiles PackedTiles::for_matrix_unit(const Target& target, const Sym& rows) {
  constexpr int one = 16;
  PackedTiles tiles(weight_format("bf16"), target, rows, {});
  tiles.uses_matrix_unit = true;
  tiles.heights = proves_at_most(rows, one) ? std::vector{one} : std::vector{one, 2 * one};
  return tiles;
}

void PackedTiles::write_cell(Value cell, Value activations) const {
  if (!format.is_integer()) return store(cell, cast(activations, cell_dtype));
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

PackedProduct PackedProduct::parameters_of(Builder& out) {
  const auto pointer = [&] { return out.parameter(pointer_type); };
  return {pointer(),       {pointer(), pointer()}, out.parameter(), pointer(),
          out.parameter(), {pointer(), pointer()}, out.parameter(), out.parameter()};
}

std::vector<Value> PackedProduct::arguments() const {
  return {cells, panel.words, panel.scales, groups, result, result_stride, ahead.words, ahead.scales, cursor, pace};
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

void multiply_packed(Emitter& out, const PackedTiles& tiles, int height, const PackedProduct& product) {
  const std::string name = fmt::format("fusee_packed_{}_{}_of_{}{}", tiles.format.name, height, tiles.heights.back(),
                                       tiles.are_several ? "s" : "");
  if (!out.subroutines.contains(name)) out.subroutines[name] = Tile(name, tiles, height).build();
  out.call(name, product.arguments());
}

}  // namespace fusee::kernel
