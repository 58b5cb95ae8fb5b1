// A task sorts whole rows, by merging runs of 1, 2, 4, ... keys from one half of its scratch memory into the other.

#include <bit>

#include "core/interrupts.h"
#include "kernel/cpu/templates.h"
#include "kernel/fusion/row_space.h"

namespace fusee::kernel {
namespace {

class Sort {
 public:
  explicit Sort(Emitter& out)
      : out_(out),
        space_(out.group, out.target),
        length_(out.value_of(space_.length)),
        // A merge looks one place past the end of a run.
        keys_(out.scratch(sort_key_type(space_.dtype), 2 * space_.length + 1)),
        origins_(out.scratch(DType::i64, 2 * space_.length + 1)) {}

  void emit() {
    const Sym rows = product(space_.across.extents);
    const Sym per_task = max(elements_per_task / 8 / max(space_.length, 1), 1);
    out_.loop(piece(out_.task_in({ceil_div(rows, per_task)})[0], per_task, rows), [&](const Sym& row) { sort(row); });
  }

 private:
  static Value place(const Buffer& buffer, Value position) {
    return advance(buffer.base, position * static_cast<double>(byte_size(buffer.dtype)));
  }
  static Value element(const Buffer& buffer, Value position) { return load(place(buffer, position), {buffer.dtype}); }

  /// Without a branch, since no processor could predict it.
  void merge(Value from, Value to, Value start, Value run) const {
    const Value middle = from + smaller(start + run, length_);
    const Value end = smaller(start + run + run, length_);
    const Variable lefts(from + start);
    const Variable rights(middle);
    out_.repeat(to + start, to + end, [&](Value position) {
      const Value left = lefts.get();
      const Value right = rights.get();
      const Value is_less = element(keys_, right) < element(keys_, left);
      const Value takes_right = cast((right < from + end) & (equal(left, middle) | is_less), DType::i64);
      const Value taken = left + (right - left) * takes_right;
      for (const Buffer* buffer : {&keys_, &origins_}) store(place(*buffer, position), element(*buffer, taken));
      lefts.set(left + 1 - takes_right);
      rights.set(right + takes_right);
    });
  }

  /// Whether runs of this length are still to be merged. A long row takes seconds, so each level looks for Ctrl-C.
  Value goes_on(Value run) const {
    constexpr int64_t longest_quick_row = 1 << 18;
    if (proves_at_most(space_.length, longest_quick_row)) return run < length_;
    const Variable length(length_);
    out_.branch((run < length_) & (out_.integer(longest_quick_row) < length_),
                [&] { length.set(select(equal(call_libm(interrupt_import, {run}), run.like(0)), length_, run)); });
    return run < length.get();
  }

  void sort(const Sym& row) {
    const int lanes = out_.target.lanes();
    out_.vector_loop(whole(space_.length), lanes, [&](const Sym& position) {
      const Value x = out_.evaluate(space_.operand, space_.index_at(row, position));
      out_.write(keys_, position, sort_key(x, space_.anchor.is_descending()));
      out_.write(origins_, position, out_.value_of(position));
    });
    const Value zero = out_.integer(0);
    const Variable sorted(zero);
    const int64_t levels = space_.length.is_constant() ? std::bit_width<uint64_t>(space_.length.constant()) : 48;
    out_.repeat(zero, out_.integer(levels), [&](Value level) {
      const Value run = arithmetic(Prim::shift_left, zero.like(1), level);
      out_.branch(goes_on(run), [&] {
        const Value from = sorted.get();
        const Value merges = arithmetic(Prim::shift_right, length_ + -1, level + 1) + 1;
        out_.repeat(zero, merges, [&](Value number) { merge(from, length_ - from, number * run * 2, run); });
        sorted.set(length_ - from);
      });
    });
    const Buffer result{place(origins_, sorted.get()), DType::i64};
    out_.vector_loop(whole(space_.length), lanes, [&](const Sym& position) {
      out_.store_anchor(space_.index_at(row, position), out_.read(result, position));
    });
  }

  Emitter& out_;
  const RowSpace space_;
  const Value length_;
  const Buffer keys_;
  const Buffer origins_;
};

}  // namespace

void emit_sort(Emitter& out) { Sort(out).emit(); }

}  // namespace fusee::kernel
