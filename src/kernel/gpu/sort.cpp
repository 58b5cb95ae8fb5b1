// A thread follows one element, and works out its rank: first within a run that a block holds in shared memory, by
// counting, and then in each further launch among several sorted runs, by binary search. Of equal keys, those in
// earlier runs come first, which keeps the sort stable.

#include <algorithm>
#include <bit>

#include "kernel/fusion/row_space.h"
#include "kernel/gpu/templates.h"

namespace fusee::kernel::simt {
namespace {

/// A thread searches so many runs at once, which takes no longer than one.
constexpr int64_t runs_at_once = 4;
/// Launches that only a longer row than the example's has use for are few, and merge this many runs each.
constexpr int64_t most_runs = 32;
constexpr int64_t longest_row = int64_t{1} << 30;

class Sort : public Block {
 public:
  /// `launch` counts from 0. The last one stores the result.
  Sort(const Group& group, const Target& target, const RowSpace& space, size_t launch, bool is_last)
      : Block(group, target, usual_threads(target)),
        space_(space),
        length_(space.length),
        rows_(product(space.across.extents)),
        key_type_(sort_key_type(space.dtype)),
        is_last_(is_last) {
    assume_at_most(length_, longest_row);
    if (launch == 0 && is_last) return;
    for (Runs* runs : {&from_, &to_})
      *runs = {scratch(key_type_, rows_ * length_), scratch(DType::i32, rows_ * length_)};
    if (launch % 2 == 1) std::swap(from_, to_);
  }

  void sort_runs(int run) {
    const Index thread = thread_in({threads / run, run});
    const Index block = block_in({ceil_div(rows_, threads / run), ceil_div(length_, run)});
    const Sym row = block[0] * (threads / run) + thread[0];
    const Sym position = block[1] * run + thread[1];
    const Value x = evaluate(space_.operand, space_.index_at(clamped(row, rows_), clamped(position, length_)));
    const Value key = select(is_less(position, length_), sort_key(x, space_.anchor.is_descending()),
                             extreme_of(*this, key_type_, true));
    const Buffer keys = shared(key_type_, threads);
    write(keys, thread[0] * run + thread[1], key);
    barrier();

    within(row, rows_, [&](const Sym& own_row) {
      within(position, length_, [&](const Sym& own) {
        const Variable rank(integer(0, DType::i32));
        const int lanes = std::min(run, target.lanes(key_type_));
        vector_loop(whole(run), lanes, [&](const Sym& other) {
          const Value other_key = read(keys, thread[0] * run + other);
          const Value precedes = select(is_less(other, thread[1]), other_key <= key, other_key < key);
          rank.set(rank.get() + sum_of_lanes(cast(precedes, DType::i32)));
        });
        place(own_row, narrow(block[1] * run) + rank.get(), key, narrow(own));
      });
    });
  }

  /// Merges each `count` runs of this length into one.
  void merge_runs(int64_t run, int64_t count) {
    const Sym number = block_in({ceil_div(rows_ * length_, threads)})[0] * threads + thread_in({threads})[0];
    within(number, rows_ * length_, [&](const Sym& element) {
      const Sym row = bind(position_of(element / length_), rows_);
      const Value key = read(from_.keys, element);
      const Value origin = read(from_.origins, element);
      const Value position = narrow(element % length_);
      const Value own_start = position & position.like(static_cast<double>(-run));
      const Value start = position & position.like(static_cast<double>(-run * count));
      const Value size = smaller(narrow(length_) - start, start.like(static_cast<double>(run * count)));
      const Variable rank(start + (position - own_start));
      const Value rounds = ((size + -1) >> std::countr_zero<uint64_t>(run * runs_at_once)) + 1;
      repeat(rounds.like(0), rounds, [&](Value round) {
        const Value skipped = round * static_cast<double>(run * runs_at_once);
        const Value offsets = skipped + lane_numbers(runs_at_once, DType::i32) * static_cast<double>(run);
        const Value starts = start + offsets;
        const Value sizes = select(equal(starts, own_start), size.like(0), size - offsets);
        rank.set(rank.get() + sum_of_lanes(count_before(key, row, starts, sizes, starts < own_start, run)));
      });
      place(row, rank.get(), key, origin);
    });
  }

 private:
  struct Runs {
    Buffer keys;
    /// Where each key was in its row.
    Buffer origins;
  };

  Value narrow(const Sym& position) { return cast(position_of(position), DType::i32); }

  /// How many keys come before `key` in each lane's run. `sizes` may be negative, or more than a `run`.
  Value count_before(Value key, const Sym& row, Value starts, Value sizes, Value are_earlier, int64_t run) {
    const Value keys = address(from_.keys, row * length_);
    const Value whole_run = starts.like(static_cast<double>(run));
    const Value ends = smaller(sizes, whole_run);
    const Variable counts(splat(starts.like(0), starts.lanes()));
    repeat(starts.like(0), starts.like(std::bit_width<uint64_t>(run)), [&](Value halvings) {
      const Value tried = counts.get() + arithmetic(Prim::shift_right, whole_run, halvings);
      const Value exists = tried <= ends;
      const Value other = gather(keys, select(exists, starts + tried + -1, starts.like(0)), key_type_, {});
      counts.set(select(exists & select(are_earlier, other <= key, other < key), tried, counts.get()));
    });
    return counts.get();
  }

  void place(const Sym& row, Value rank, Value key, Value origin) {
    const Sym position = bind(rank, length_);
    if (is_last_) return store_anchor(space_.index_at(row, position), cast(origin, DType::i64));
    write(to_.keys, row * length_ + position, key);
    write(to_.origins, row * length_ + position, origin);
  }

  const RowSpace& space_;
  const Sym length_;
  const Sym rows_;
  const DType key_type_;
  const bool is_last_;
  Runs from_;
  Runs to_;
};

}  // namespace

Kernels generate_sort(const Group& group, const Target& target) {
  const RowSpace space(group, target);
  const int64_t example = space.length.hint();
  const int64_t longest = space.length.is_constant() ? example : longest_row;
  // The lengths of the sorted runs after each launch.
  std::vector<int64_t> runs{
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(longest, usual_threads(target))))};
  while (runs.back() < std::min(longest, longest_row))
    runs.push_back(std::min(runs.back() * (runs.back() < example ? runs_at_once : most_runs), longest_row));

  Kernels kernels;
  for (size_t launch = 0; launch < runs.size(); ++launch) {
    Sort out(group, target, space, launch, launch + 1 == runs.size());
    launch == 0 ? out.sort_runs(static_cast<int>(runs[0]))
                : out.merge_runs(runs[launch - 1], runs[launch] / runs[launch - 1]);
    kernels.push_back(out.finish());
  }
  return kernels;
}

}  // namespace fusee::kernel::simt
