#include "kernel/cpu/gemm/integer_tiles.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <tuple>

#include "kernel/cpu/gemm/row_pointers.h"

namespace fusee::kernel {
namespace {

using ByteDots = Target::ByteDots;

constexpr int group = WeightFormat::group;
constexpr int64_t word_bytes = 4;
constexpr int quads = group / word_bytes;

Value byte_of(Value word, int number, bool is_signed) {
  return is_signed ? (word << (24 - 8 * number)) >> 24 : (word >> (8 * number)) & word.like(0xff);
}

/// The bytes of a format's levels, in each 16 bytes of a vector.
Value table_of(Builder& out, const WeightFormat& format, int lanes) {
  const Value numbers = out.lane_numbers(lanes, DType::i32) & out.integer(3, DType::i32);
  Value table = numbers.like(0);
  for (int word = 0; word < 4; ++word) {
    int bytes = 0;
    for (int byte = 0; byte < word_bytes; ++byte) bytes |= (format.levels[4 * word + byte] + format.zero) << 8 * byte;
    table = select(equal(numbers, numbers.like(word)), numbers.like(bytes), table);
  }
  return table;
}

/// The `quad`-th four weights of a group as bytes, for as many columns as there are lanes. The group's words for the
/// first of those are at `words`.
Value load_bytes(const WeightFormat& format, Value words, int lanes, int quad) {
  const auto word = [&](int number) {
    return load(advance(words, word_bytes * number * WeightFormat::panel_width), {DType::i32, lanes});
  };
  if (format.bits == 8) return word(quad);
  std::optional<Value> codes;
  for (const BitPlane& plane : format.planes()) {
    const Value fields = word(plane.first + 4 * quad / plane.per_word());
    const int shift = plane.shift_of(4 * quad % plane.per_word()) - plane.first;
    const Value bits = (shift < 0 ? fields << -shift : fields >> shift) &
                       fields.like(0x01010101 * (((1 << plane.bits) - 1) << plane.first));
    codes = codes ? *codes | bits : bits;
  }
  return format.levels.empty() ? *codes : lookup_bytes(table_of(*words.builder, format, lanes), *codes);
}

void emit_widener(Builder& out, const WeightFormat& format, int lanes) {
  const Value words = out.parameter(pointer_type);
  const Value groups = out.parameter();
  const Value to = out.parameter(pointer_type);
  constexpr int64_t row_bytes = word_bytes * WeightFormat::panel_width;
  out.repeat(out.integer(0), groups, [&](Value number) {
    out.repeat(out.integer(0), out.integer(WeightFormat::panel_width / lanes), [&](Value vector) {
      const Value side = vector * (word_bytes * lanes);
      for (int quad = 0; quad < quads; ++quad)
        store(advance(advance(to, number * (quads * row_bytes) + side), quad * row_bytes),
              load_bytes(format, advance(words, number * (format.bits * row_bytes) + side), lanes, quad));
    });
  });
}

/// Where the vectors of a panel are more than the registers have room for, each cell is passed once for each part.
class IntegerTile {
 public:
  IntegerTile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in)
      : out_(out),
        target_(target),
        kernel_(kernel),
        format_(*kernel.format),
        stored_(kernel.is_widened ? weight_format("int8") : format_),
        in_(in),
        lanes_(target.lanes()),
        vectors_(std::clamp(static_cast<int>(std::bit_floor(most_sums() / unsigned(kernel.rows))), 2, kernel.vectors)),
        paired_rows_(target.has_byte_matrices ? kernel.rows / 2 * 2 : 0),
        group_bytes_(word_bytes * stored_.bits * WeightFormat::panel_width),
        rows_(in, kernel.rows),
        prefetching_(in.prefetcher, kernel.rows * vectors_ * group / depth_per_turn, kernel.bursts,
                     kernel.rows >= fewest_rows_for_queue) {}

  void emit() const {
    kernel_.cell > 0 ? multiply_cells() : multiply_plain_bytes();
    prefetching_.finish();
  }

 private:
  void multiply_plain_bytes() const {
    out_.repeat(out_.integer(0), out_.integer(kernel_.vectors / vectors_), [&](Value part) {
      const Value first_column = part * (vectors_ * lanes_);
      std::vector<Variable> sums;
      while (std::ssize(sums) < int64_t{kernel_.rows} * vectors_)
        sums.emplace_back(splat(out_.integer(0, DType::i32), lanes_));
      multiply_groups(out_.integer(0), quotient(in_.depth, out_.integer(group)), first_column, sums);
      rows_.move(out_.integer(0) - in_.depth);
      for (int row = 0; row < kernel_.rows; ++row)
        for (int vector = 0; vector < vectors_; ++vector)
          store(advance(in_.sums_at(row, word_bytes * vector * lanes_), first_column * word_bytes),
                sums[row * vectors_ + vector].get());
    });
  }

  void multiply_cells() const {
    const Value groups = quotient(in_.cell, out_.integer(group));
    const Value cells = quotient(in_.depth, in_.cell);
    out_.repeat(out_.integer(0), cells, [&](Value cell) {
      if (format_.has_cell_scales()) prefetch(advance(in_.scales, (cells + cell + scale_lines_ahead) * line_bytes), 2);
      out_.repeat(out_.integer(0), out_.integer(kernel_.vectors / vectors_), [&](Value part) {
        multiply_cell(cell, groups, part * (vectors_ * lanes_));
        rows_.move(out_.integer(0) - in_.cell);
      });
      rows_.move(in_.cell + 2 * word_bytes);
    });
  }

  unsigned most_sums() const { return target_.vector_registers * (target_.byte_dots == ByteDots::pairs ? 2 : 3) / 4; }

  void multiply_cell(Value cell, Value groups, Value first_column) const {
    std::vector<Variable> sums;
    for (int row = 0; row < kernel_.rows; ++row) {
      const Value start = format_.has_sign() ? out_.integer(0, DType::i32)
                                             : load(advance(rows_.at(row), in_.cell + word_bytes), {DType::i32});
      for (int vector = 0; vector < vectors_; ++vector) sums.emplace_back(splat(start, lanes_));
    }
    multiply_groups(cell * groups, (cell + 1) * groups, first_column, sums);
    const auto add_all = [&](bool is_first) {
      std::vector<std::optional<Value>> scales;
      for (int vector = 0; vector < vectors_; ++vector)
        scales.push_back(load_cell_scales(format_, advance(in_.scales, first_column * byte_size(DType::bf16)), cell,
                                          vector * lanes_, lanes_));
      const Variable place(advance(in_.sums, first_column * word_bytes));
      for (int row = 0; row < kernel_.rows; ++row) {
        const Value scale = load(rows_.at(row), {DType::f32});
        for (int vector = 0; vector < vectors_; ++vector)
          CellProduct{advance(place.get(), word_bytes * vector * lanes_), sums[row * vectors_ + vector].get(), scale,
                      scales[vector]}
              .add(is_first);
        place.set(advance(place.get(), in_.sums_stride));
      }
    };
    out_.branch(equal(cell, cell.like(0)), [&] { add_all(true); }, [&] { add_all(false); });
  }

  void multiply_groups(Value first, Value end, Value first_column, const std::vector<Variable>& sums) const {
    const Value words = advance(in_.panel, first_column * word_bytes);
    exchange_halves(sums);
    out_.repeat(first, end, [&](Value number) {
      prefetching_.take(number);
      if (paired_rows_ > 0) multiply_pairs_of_rows(advance(words, number * group_bytes_), sums);
      if (paired_rows_ < kernel_.rows) multiply_group(advance(words, number * group_bytes_), sums);
      rows_.move(out_.integer(group));
    });
    exchange_halves(sums);
  }

  /// Turns the sums of two rows and four columns into two blocks of 2 x 2, as `byte_matrices` keeps them, and back.
  void exchange_halves(const std::vector<Variable>& sums) const {
    for (int row = 0; row < paired_rows_; row += 2)
      for (int vector = 0; vector < vectors_; ++vector) {
        const Variable& upper = sums[row * vectors_ + vector];
        const Variable& lower = sums[(row + 1) * vectors_ + vector];
        const Value left = shuffle(upper.get(), lower.get(), {0, 1, 4, 5});
        lower.set(shuffle(upper.get(), lower.get(), {2, 3, 6, 7}));
        upper.set(left);
      }
  }

  /// Zipped, two quads of four columns are two matrices of two columns by eight steps.
  void multiply_pairs_of_rows(Value words, const std::vector<Variable>& sums) const {
    for (int quad = 0; quad < quads; quad += 2) {
      const auto bytes_of = [&](int row) { return load(advance(rows_.at(row), quad * word_bytes), {DType::i32, 2}); };
      std::vector<Value> activations;
      for (int row = 0; row < paired_rows_; row += 2)
        activations.push_back(shuffle(bytes_of(row), bytes_of(row + 1), {0, 1, 2, 3}));
      for (int vector = 0; vector < vectors_; ++vector) {
        const Value even = weights_at(words, vector, quad);
        const Value odd = weights_at(words, vector, quad + 1);
        const Value halves[] = {shuffle(even, odd, {0, 4, 1, 5}), shuffle(even, odd, {2, 6, 3, 7})};
        for (int row = 0; row < paired_rows_; ++row) {
          const Variable& sum = sums[row * vectors_ + vector];
          sum.set(byte_matrices(activations[row / 2], halves[row % 2], sum.get()));
        }
      }
    }
  }

  Value weights_at(Value words, int vector, int quad) const {
    const Value bytes = load_bytes(stored_, advance(words, word_bytes * vector * lanes_), lanes_, quad);
    return kernel_.cell > 0 && !format_.has_sign() && has_signed_weights(format_.zero, target_)
               ? bytes ^ bytes.like(~0x7f7f7f7f)
               : bytes;
  }

  void multiply_group(Value words, const std::vector<Variable>& sums) const {
    // So many sums of pairs fit in 16 bits.
    const int run = target_.byte_dots != ByteDots::pairs
                        ? 1
                        : INT16_MAX / (2 * (2 * format_.zero - 1) * largest_activation(format_.zero, target_));
    for (int first = 0; first < quads; first += run) {
      const int count = std::min(run, quads - first);
      std::vector<std::vector<Value>> weights(vectors_);
      for (int vector = 0; vector < vectors_; ++vector)
        for (int quad = first; quad < first + count; ++quad) weights[vector].push_back(weights_at(words, vector, quad));
      for (int row = paired_rows_; row < kernel_.rows; ++row) {
        std::vector<Value> activations;
        for (int quad = first; quad < first + count; ++quad)
          activations.push_back(splat(load(advance(rows_.at(row), quad * word_bytes), {DType::i32}), lanes_));
        for (int vector = 0; vector < vectors_; ++vector) {
          const Variable& sum = sums[row * vectors_ + vector];
          sum.set(add_products(weights[vector], activations, sum.get()));
        }
      }
    }
  }

  /// Each value holds four bytes in a lane.
  Value add_products(const std::vector<Value>& weights, const std::vector<Value>& activations, Value sum) const {
    const ByteDots kind = target_.byte_dots;
    // The instructions take the bytes without a sign first.
    const auto in_order = [&](Value of_panel) {
      return has_unsigned_rows(kernel_) ? std::pair(activations[0], of_panel) : std::pair(of_panel, activations[0]);
    };
    if (kind == ByteDots::pairs && kernel_.cell == 0) {
      // Two products of whole bytes may not fit in 16 bits, so each pair gets one at a time.
      for (const int mask : {0x00ff00ff, ~0x00ff00ff})
        sum = sum + sum_of_pairs(std::apply(byte_pairs, in_order(weights[0] & sum.like(mask))));
      return sum;
    }
    if (kind == ByteDots::pairs) {
      Value pairs = std::apply(byte_pairs, in_order(weights[0]));
      for (size_t i = 1; i < weights.size(); ++i) pairs = pairs + byte_pairs(weights[i], activations[i]);
      return sum + sum_of_pairs(pairs);
    }
    const auto [first, second] = in_order(weights[0]);
    return kind == ByteDots::none ? emulated_dot_bytes(first, second, sum)
                                  : dot_bytes(first, second, sum, kind == ByteDots::signed_quads);
  }

  Builder& out_;
  const Target& target_;
  const Microkernel& kernel_;
  const WeightFormat& format_;
  /// How the panel that it reads holds the codes.
  const WeightFormat& stored_;
  const TileArguments& in_;
  const int lanes_;
  /// Of a part.
  const int vectors_;
  /// Arm's i8mm takes the first so many rows two at a time.
  const int paired_rows_;
  const int64_t group_bytes_;
  const RowPointers rows_;
  const PrefetchTurns prefetching_;
};

}  // namespace

int largest_activation(int zero, const Target& target) {
  // Without VNNI, x86 adds pairs of products in 16 bits, which a weight of 8 bits leaves 7 of.
  if (target.byte_dots == ByteDots::pairs) return zero == 128 ? 64 : 127;
  return zero == 0 && target.byte_dots != ByteDots::signed_quads ? 255 : 127;
}

/// Arm multiplies bytes that both have a sign, which a weight of 8 bits has no room for.
bool has_signed_weights(int zero, const Target& target) {
  return target.byte_dots == ByteDots::signed_quads && zero == 128;
}

Value emulated_dot_bytes(Value weights, Value activations, Value sums) {
  for (int byte = 0; byte < word_bytes; ++byte)
    sums = sums + byte_of(weights, byte, false) * byte_of(activations, byte, true);
  return sums;
}

void widen_panel(Emitter& out, const WeightFormat& format, Value words, int64_t groups, Value to) {
  out.call_subroutine(fmt::format("fusee_widen_{}", format.name),
                      [&](Builder& own) { emit_widener(own, format, out.target.lanes()); },
                      {words, out.integer(groups), to});
}

void CellProduct::add(bool is_first) const {
  const Value sums = cast(integers, DType::f32);
  const Value scaled = weight_scales ? sums * *weight_scales : sums;
  store(place, is_first ? scaled * activation_scale : fma(scaled, activation_scale, load(place, sums.type())));
}

std::optional<Value> load_cell_scales(const WeightFormat& format, Value scales, Value cell, int column, int lanes) {
  if (!format.has_cell_scales()) return std::nullopt;
  const Value place = advance(scales, (cell * WeightFormat::panel_width + column) * byte_size(DType::bf16));
  return cast(load(place, {DType::bf16, lanes}), DType::f32);
}

void emit_integer_tile(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  IntegerTile(out, target, kernel, in).emit();
}

}  // namespace fusee::kernel
