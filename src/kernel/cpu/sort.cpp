// A task sorts whole rows, as integer keys in its scratch memory: a short row by counting the keys before each, and a
// long one by an LSD radix sort. For top-k it first drops the keys beyond a bound that k of them are known to meet.

#include "core/interrupts.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_space.h"

namespace fusee::kernel {
namespace {

/// Wide digits save passes, but their buckets repay only a long row.
constexpr int narrow_digit = 8;
constexpr int wide_digit = 11;
constexpr int long_row = 8 << wide_digit;
/// Counting takes time with the square of the length. Up to so many vectors, that is less than the buckets take.
constexpr int most_counted_vectors = 8;

Value place(const Buffer& buffer, Value position) {
  return advance(buffer.base, cast(position, DType::i64) * static_cast<double>(byte_size(buffer.dtype)));
}

Value element(const Buffer& buffer, Value position, int lanes = 1) {
  return load(place(buffer, position), {buffer.dtype, lanes});
}

Value across_lanes(Value vector, Value (*combine)(Value, Value)) {
  return vector.lanes() == 1 ? vector : across_lanes(combine(half_of(vector, 0), half_of(vector, 1)), combine);
}

/// Keys, and where each was in its row. There is room for two copies, which the passes of a sort use in turn.
struct Records {
  Buffer keys;
  Buffer origins;
};

class Sort {
 public:
  explicit Sort(Emitter& out)
      : out_(out),
        space_(out.group, out.target),
        lanes_(out.target.lanes()),
        zero_(out.integer(0)),
        origin_type_(proves_at_most(space_.length, INT32_MAX / 2) ? DType::i32 : DType::i64),
        row_(records_for(space_.length)),
        counts_(out.scratch(origin_type_, 1 << wide_digit)) {}

  void emit() {
    const Sym rows = product(space_.across.extents);
    const Sym per_task = max(elements_per_task / 4 / max(space_.length, 1), 1);
    out_.loop(piece(out_.task_in({ceil_div(rows, per_task)})[0], per_task, rows), [&](const Sym& row) { emit(row); });
  }

 private:
  /// The last vector may reach past the end.
  Records records_for(const Sym& length) const {
    const Sym room = 2 * length + lanes_;
    return {out_.scratch(sort_key_type(space_.dtype), room), out_.scratch(origin_type_, room)};
  }

  void emit(const Sym& row) {
    const Sym& wanted = space_.anchor.sizes()[space_.dims[0]];
    out_.vector_loop(whole(space_.length), lanes_, [&](const Sym& position) {
      const Value x = out_.evaluate(space_.operand, space_.index_at(row, position));
      out_.write(row_.keys, position, sort_key(x, space_.anchor.is_descending()));
      out_.write(row_.origins, position, cast(out_.value_of(position), origin_type_));
    });
    const Variable length(out_.value_of(space_.length));
    // With twice as many groups as wanted keys, about 1.4 times as many keys remain.
    const Sym groups = round_up(2 * wanted, lanes_);
    if (wanted != space_.length)
      out_.branch(out_.is_less(2 * groups - 1, space_.length) & out_.is_less(0, wanted),
                  [&] { length.set(keep_up_to(bound_for(wanted, groups), length.get())); });
    const Buffer result{place(row_.origins, sort(row_, length.get())), origin_type_};
    out_.vector_loop(whole(wanted), lanes_, [&](const Sym& position) {
      out_.store_anchor(space_.index_at(row, position), cast(out_.read(result, position), DType::i64));
    });
  }

  /// Gives `body` the first position of each vector, and which of its lanes are below `length`.
  void for_each_vector(Value length, FunctionRef<void(Value start, Value active)> body) const {
    out_.repeat(zero_, quotient(length + (lanes_ - 1), length.like(lanes_)), [&](Value number) {
      const Value start = number * lanes_;
      body(start,
           out_.lane_numbers(lanes_, DType::i32) < cast(smaller(length - start, start.like(lanes_)), DType::i32));
    });
  }

  /// A key that `wanted` of the row's keys do not exceed: the one of that rank among the minima of disjoint groups.
  Value bound_for(const Sym& wanted, const Sym& groups) const {
    const Records minima = records_for(groups);
    const Value stride = out_.value_of(groups);
    for_each_vector(stride, [&](Value start, Value) {
      const Variable least(element(row_.keys, start, lanes_));
      out_.repeat(zero_.like(1), out_.value_of(space_.length / groups), [&](Value member) {
        least.set(smaller(least.get(), element(row_.keys, member * stride + start, lanes_)));
      });
      store(place(minima.keys, start), least.get());
    });
    return element(minima.keys, sort(minima, stride) + out_.value_of(wanted - 1));
  }

  /// Moves the records whose keys do not exceed `bound` to the front, in order. Returns how many there are.
  Value keep_up_to(Value bound, Value length) const {
    const Variable kept(zero_);
    for_each_vector(length, [&](Value start, Value active) {
      out_.branch(any(active & (element(row_.keys, start, lanes_) <= bound)), [&] {
        out_.repeat(start, smaller(start + lanes_, length), [&](Value position) {
          const Value key = element(row_.keys, position);
          store(place(row_.keys, kept.get()), key);
          store(place(row_.origins, kept.get()), cast(position, origin_type_));
          kept.set(kept.get() + cast(key <= bound, DType::i64));
        });
      });
    });
    return kept.get();
  }

  /// A stable sort of the first `length` records. Returns where the sorted ones start.
  Value sort(const Records& records, Value length) const {
    const Variable start(length);
    out_.branch(
        length <= length.like(most_counted_vectors * lanes_), [&] { sort_by_counting(records, length); },
        [&] { start.set(sort_by_digits(records, length)); });
    return start.get();
  }

  /// Leaves the sorted records after the others.
  void sort_by_counting(const Records& records, Value length) const {
    for_each_vector(length, [&](Value start, Value active) {
      const Value keys = element(records.keys, start, lanes_);
      const Value positions = out_.lane_numbers(lanes_, DType::i32) + cast(start, DType::i32);
      const Variable ranks(splat(cast(length, DType::i32), lanes_));
      const auto count = [&](Value begin, Value end, FunctionRef<Value(Value key, Value position)> precedes) {
        out_.repeat(begin, end, [&](Value other) {
          ranks.set(ranks.get() + cast(precedes(element(records.keys, other), cast(other, DType::i32)), DType::i32));
        });
      };
      const Value end = smaller(start + lanes_, length);
      count(zero_, start, [&](Value key, Value) { return key <= keys; });
      count(start, end, [&](Value key, Value at) { return (key < keys) | (equal(key, keys) & (at < positions)); });
      count(end, length, [&](Value key, Value) { return key < keys; });
      scatter(records.origins.base, ranks.get(), element(records.origins, start, lanes_), active);
      if (&records != &row_) scatter(records.keys.base, ranks.get(), keys, active);
    });
  }

  /// Folds a term of each key, where `neutral` stands for the keys past the end.
  Value fold(const Records& records, Value length, Value neutral, Value (*combine)(Value, Value),
             FunctionRef<Value(Value)> term) const {
    const Variable total(splat(term(neutral), lanes_));
    for_each_vector(length, [&](Value start, Value active) {
      total.set(combine(total.get(), term(select(active, element(records.keys, start, lanes_), neutral))));
    });
    return across_lanes(total.get(), combine);
  }

  /// Sorts by the keys' distances from the least, and skips the digits that are 0 in all of those.
  Value sort_by_digits(const Records& records, Value length) const {
    const Value least = fold(records, length, element(records.keys, zero_), smaller, [](Value key) { return key; });
    const Value used_bits = fold(records, length, least, operator|, [&](Value key) { return key - least; });
    const Variable sorted(zero_);
    const Value digit_bits = select(length < length.like(long_row), zero_.like(narrow_digit), zero_.like(wide_digit));
    const Value buckets = arithmetic(Prim::shift_left, zero_.like(1), digit_bits);
    const Value passes = quotient(digit_bits + static_cast<double>(8 * byte_size(least.dtype()) - 1), digit_bits);
    out_.repeat(zero_, passes, [&](Value pass) {
      const auto digit_of = [&](Value bits) {
        return arithmetic(Prim::shift_right, bits, cast(pass * digit_bits, bits.dtype())) &
               cast(buckets + -1, bits.dtype());
      };
      out_.branch((least.like(0) < digit_of(used_bits)) & goes_on(length, pass), [&] {
        const Value from = sorted.get();
        distribute(records, from, length - from, length, buckets, [&](Value key) { return digit_of(key - least); });
        sorted.set(length - from);
      });
    });
    return sorted.get();
  }

  /// One pass of the radix sort.
  void distribute(const Records& records, Value from, Value to, Value length, Value buckets,
                  FunctionRef<Value(Value)> digit) const {
    for_each_vector(buckets, [&](Value start, Value) {
      store(place(counts_, start), splat(out_.integer(0, origin_type_), lanes_));
    });
    const auto count = [&](Value key) {
      const Value counter = place(counts_, digit(key));
      const Value before = load(counter, {origin_type_});
      store(counter, before + 1);
      return before;
    };
    out_.repeat(from, from + length, [&](Value position) { count(element(records.keys, position)); });
    const Variable start(cast(to, origin_type_));
    out_.repeat(zero_, buckets, [&](Value bucket) {
      const Value size = element(counts_, bucket);
      store(place(counts_, bucket), start.get());
      start.set(start.get() + size);
    });
    out_.repeat(from, from + length, [&](Value position) {
      const Value key = element(records.keys, position);
      const Value origin = element(records.origins, position);
      const Value slot = count(key);
      store(place(records.keys, slot), key);
      store(place(records.origins, slot), origin);
    });
  }

  /// A long row takes seconds, so each pass looks for Ctrl-C.
  Value goes_on(Value length, Value pass) const {
    constexpr int64_t longest_quick_row = 1 << 18;
    const Variable is_wanted(out_.integer(1, DType::boolean));
    if (!proves_at_most(space_.length, longest_quick_row))
      out_.branch(out_.integer(longest_quick_row) < length,
                  [&] { is_wanted.set(equal(call_libm(interrupt_import, {pass}), zero_)); });
    return is_wanted.get();
  }

  Emitter& out_;
  const RowSpace space_;
  const int lanes_;
  const Value zero_;
  const DType origin_type_;
  const Records row_;
  const Buffer counts_;
};

}  // namespace

void emit_sort(Emitter& out) { Sort(out).emit(); }

}  // namespace fusee::kernel
