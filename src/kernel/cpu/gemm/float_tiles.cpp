// The microkernels that multiply floating-point numbers in vector registers.
#include <limits>

#include "kernel/cpu/gemm/microkernel.h"
#include "kernel/cpu/gemm/row_pointers.h"
#include "kernel/cpu/transpose.h"

namespace fusee::kernel {
namespace {

using Kind = Microkernel::Kind;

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

/// The `field`-th number in each word of bf16 or fp8.
Value real_in(const WeightFormat& format, Value word, int field) {
  if (format.bits == 16) return bitcast(field == 0 ? word << 16 : word & word.like(-0x10000), DType::f32);
  // The sign stays, and the rest moves to the low end of an f32's exponent. No code is subnormal, which would be slow.
  return bitcast(((word << (24 - 8 * field)) >> 4) & word.like(INT32_MIN + 0x07f00000), DType::f32) * 0x1p120;
}

/// Each result is a place and what goes there.
void store_or_add(Builder& out, const TileArguments& in, const std::vector<std::pair<Value, Value>>& results) {
  out.branch(
      equal(in.continues, out.integer(0)),
      [&] {
        for (const auto& [place, total] : results) store(place, total);
      },
      [&] {
        for (const auto& [place, total] : results) store(place, load(place, total.type()) + total);
      });
}

class OuterProducts {
 public:
  OuterProducts(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in)
      : out_(out),
        target_(target),
        kernel_(kernel),
        in_(in),
        vector_{kernel.sums, target.lanes(kernel.sums)},
        vectors_(kernel.kind == Kind::folded ? fold : kernel.vectors),
        in_pairs_(kernel.row_dtype == DType::bf16),
        // Two FMA units with a latency of 4 need 8 independent sums, so a small tile keeps several steps apart.
        banks_(kernel.sums_in_order ? 1 : std::min((8 + kernel.rows * vectors_ - 1) / (kernel.rows * vectors_), 4)),
        rows_(in, kernel.rows),
        panel_(in.panel) {
    while (std::ssize(sums_) < banks_ * kernel.rows * vectors_)
      sums_.emplace_back(splat(out.number(0, vector_.dtype), vector_.lanes));
  }

  void emit() {
    if (kernel_.resumes_sums) out_.branch(!equal(in_.continues, out_.integer(0)), [&] { load_sums(); });
    const int per_step = kernel_.depth_per_step();
    const PrefetchTurns prefetching(in_.prefetcher, kernel_.rows * kernel_.vectors, kernel_.bursts,
                                    kernel_.rows >= fewest_rows_for_queue);
    const Value turns = quotient(in_.depth, out_.integer(depth_per_turn));
    out_.repeat(out_.integer(0), turns, [&](Value turn) {
      prefetching.take(turn);
      multiply(depth_per_turn);
    });
    out_.repeat(turns * out_.integer(depth_per_turn / per_step), quotient(in_.depth, out_.integer(per_step)),
                [&](Value) { multiply(per_step); });
    prefetching.finish();
    store_sums();
  }

 private:
  const Variable& sum(int row, int vector, int bank) const {
    return sums_[(bank * kernel_.rows + row) * vectors_ + vector];
  }

  Value panel_vector(int vector, int k) const {
    const DType stored = kernel_.format != nullptr ? DType::i32 : kernel_.panel_dtype;
    const Value loaded =
        load(advance(panel_.get(), byte_size(stored) * vector * vector_.lanes), {stored, vector_.lanes});
    // One or two rows use up a line sooner than the processor's own prefetcher brings the next from level 2.
    if (kernel_.bursts == 0 && kernel_.rows < fewest_rows_for_queue && vector * target_.vector_bytes % line_bytes == 0)
      prefetch(advance(panel_.get(), in_.panel_stride * 16 + vector * target_.vector_bytes), 1);
    if (kernel_.format == nullptr) return cast(loaded, vector_.dtype);
    return in_pairs_ ? loaded : real_in(*kernel_.format, loaded, k % kernel_.depth_per_step());
  }

  void multiply(int depth) {
    const int per_product = in_pairs_ ? 2 : kernel_.kind == Kind::folded ? fold : 1;
    const int64_t element = kernel_.rows_are_contiguous ? byte_size(kernel_.row_dtype) : 0;
    for (int k = 0; k < depth; k += per_product) {
      std::vector<Value> columns;
      for (int vector = 0; vector < vectors_; ++vector) columns.push_back(panel_vector(vector, k));
      for (int row = 0; row < kernel_.rows; ++row) {
        const Value x =
            load_repeated(advance(rows_.at(row), k * element), columns[0].type(), in_pairs_ ? 1 : per_product);
        for (int vector = 0; vector < vectors_; ++vector) {
          const Variable& total = sum(row, vector, k / per_product % banks_);
          total.set(in_pairs_ ? add_pairs(target_, x, columns[vector], total.get())
                              : fma(x, columns[vector], total.get()));
        }
      }
      if ((k + per_product) % kernel_.depth_per_step() == 0) panel_.set(advance(panel_.get(), in_.panel_stride));
      if (element == 0) rows_.move(in_.depth_stride);
    }
    if (element != 0) rows_.move(out_.integer(depth * element));
  }

  std::vector<Value> totals_of(int row) const {
    std::vector<Value> totals;
    for (int vector = 0; vector < vectors_; ++vector) {
      Value total = sum(row, vector, 0).get();
      for (int bank = 1; bank < banks_; ++bank) total = total + sum(row, vector, bank).get();
      if (kernel_.format != nullptr && kernel_.format->has_scales())
        total = total * load(advance(in_.scales, int64_t{target_.vector_bytes} * vector), vector_);
      totals.push_back(total);
    }
    if (kernel_.kind != Kind::folded) return totals;
    transpose_registers(totals);
    return {(totals[0] + totals[1]) + (totals[2] + totals[3])};
  }

  void load_sums() {
    for (int row = 0; row < kernel_.rows; ++row)
      for (int vector = 0; vector < vectors_; ++vector)
        sum(row, vector, 0).set(load(in_.sums_at(row, int64_t{target_.vector_bytes} * vector), vector_));
  }

  void store_sums() {
    std::vector<std::pair<Value, Value>> results;
    for (int row = 0; row < kernel_.rows; ++row)
      for (int64_t offset = 0; const Value total : totals_of(row))
        results.emplace_back(in_.sums_at(row, std::exchange(offset, offset + target_.vector_bytes)), total);
    if (!kernel_.resumes_sums) return store_or_add(out_, in_, results);
    for (const auto& [place, total] : results) store(place, total);
  }

  Builder& out_;
  const Target& target_;
  const Microkernel& kernel_;
  const TileArguments& in_;
  const ValueType vector_;
  /// Of sums, for each row.
  const int vectors_;
  const bool in_pairs_;
  const int banks_;
  const RowPointers rows_;
  const Variable panel_;
  std::vector<Variable> sums_;
};

/// One pass over the depth for each part of a panel that is too wide for the registers.
void emit_passes(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  const auto pass = [&](Value first_vector, int vectors) {
    Microkernel part = kernel;
    part.vectors = vectors;
    part.bursts = (kernel.bursts * vectors + kernel.vectors - 1) / kernel.vectors;
    // Words, scales and sums all have four bytes for a column.
    TileArguments own = in;
    for (Value* pointer : {&own.panel, &own.scales, &own.sums})
      *pointer = advance(*pointer, first_vector * target.vector_bytes);
    OuterProducts(out, target, part, own).emit();
  };
  const int each = kernel.vectors_per_pass();
  out.repeat(out.integer(0), out.integer(kernel.vectors / each), [&](Value number) { pass(number * each, each); });
  if (const int rest = kernel.vectors % each; rest != 0) pass(out.integer(kernel.vectors - rest), rest);
}

}  // namespace

Value add_pairs(const Target& target, Value a, Value b, Value sums) {
  return target.bf16_pairs == Target::Bf16Pairs::native ? dot_pairs(a, b, sums) : emulated_dot_pairs(a, b, sums);
}

void emit_outer_products(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  if (kernel.vectors_per_pass() == kernel.vectors) return OuterProducts(out, target, kernel, in).emit();
  // The first pass would overtake the prefetcher, so the passes take turns after some rows of the panel. A low tile
  // waits for memory, and takes 8 KiB at a time. A tall one would lose more by adding up its sums so often.
  const int64_t steps = kernel.rows <= 4 ? 64 : 256;
  const Value depth = out.integer(steps * kernel.depth_per_step());
  out.repeat(out.integer(0), quotient(in.depth + depth + -1, depth), [&](Value number) {
    TileArguments piece = in;
    piece.rows = advance(in.rows, number * depth * in.depth_stride);
    piece.panel = advance(in.panel, number * steps * in.panel_stride);
    piece.depth = smaller(in.depth - number * depth, depth);
    piece.continues = in.continues + number;
    emit_passes(out, target, kernel, piece);
  });
}

void emit_dot_products(Builder& out, const Target& target, const Microkernel& kernel, const TileArguments& in) {
  const ValueType vector{kernel.sums, target.lanes(kernel.sums)};
  const int columns = kernel.vectors;
  std::vector<Variable> sums;
  while (std::ssize(sums) < kernel.rows * columns) sums.emplace_back(splat(out.number(0, vector.dtype), vector.lanes));
  const RowPointers rows(in, kernel.rows);
  const PrefetchTurns prefetching(in.prefetcher, kernel.rows * vector.lanes / depth_per_turn, kernel.bursts, true);
  const auto step = [&](Value number, const Mask& mask) {
    const Value position = number * target.vector_bytes;
    std::vector<Value> packed;
    for (int column = 0; column < columns; ++column)
      packed.push_back(load(advance(advance(in.panel, in.panel_stride * column), position), vector));
    for (int row = 0; row < kernel.rows; ++row) {
      const Value elements = cast(load(rows.at(row), {kernel.row_dtype, vector.lanes}, mask), vector.dtype);
      for (int column = 0; column < columns; ++column) {
        const Variable& sum = sums[row * columns + column];
        sum.set(fma(elements, packed[column], sum.get()));
      }
    }
    rows.move(out.integer(vector.lanes * byte_size(kernel.row_dtype)));
  };
  const Value whole_vectors = quotient(in.depth, out.integer(vector.lanes));
  out.repeat(out.integer(0), whole_vectors, [&](Value number) {
    prefetching.take(number);
    step(number, {});
  });
  prefetching.finish();
  const Value rest = cast(in.depth - whole_vectors * vector.lanes, DType::i32);
  out.branch(rest.like(0) < rest, [&] { step(whole_vectors, out.lane_numbers(vector.lanes, DType::i32) < rest); });
  std::vector<std::pair<Value, Value>> results;
  for (int first = 0; first < std::ssize(sums); first += vector.lanes) {
    const int end = std::min<int>(first + vector.lanes, std::ssize(sums));
    std::vector<Value> some;
    for (int i = first; i < first + vector.lanes; ++i) some.push_back(sums[std::min(i, end - 1)].get());
    const Value totals = combine_lanes(some, std::plus());
    for (int i = first; i < end; ++i)
      results.emplace_back(in.sums_at(i / columns, i % columns * byte_size(vector.dtype)), extract(totals, i - first));
  }
  store_or_add(out, in, results);
}

}  // namespace fusee::kernel
