#pragma once

#include "kernel/gpu/fold.h"
#include "kernel/gpu/row_schedule.h"

namespace fusee::kernel::simt {

/// A thread's share of the work on a row.
///
/// Threads past the end of the row, or of the rows, read the last one again. Loads then need no branch and are all
/// under way together, and every thread reaches every barrier.
class RowTeam : public Block {
 public:
  struct Element {
    /// It may lie past the end.
    Sym position;
    Value x;
    /// Each lane's position in the row, if the anchor gives positions.
    Value at;
    SideValues sides;
  };
  using Batch = std::vector<Element>;
  using Term = FunctionRef<Partial(const Element&)>;

  /// With `in_parts`, each block takes one of the schedule's parts of its rows.
  RowTeam(const Group& group, const Target& target, const RowSpace& space, const RowSchedule& schedule, bool in_parts);

  const RowSpace& space;
  const RowSchedule& schedule;

  /// The lanes of a whole row's result.
  int rows_at_once() const { return schedule.along ? 1 : schedule.lanes; }
  const Sym& part() const { return part_; }

  /// Loads a row that fits, and what its epilogue needs, in one trip to memory. Weights come even before the kernel
  /// waits for its predecessor.
  void load_ahead();
  /// One pass over the row. A row that fits is loaded only once.
  void for_each_batch(FunctionRef<void(const Batch&)> visit);
  /// An element's term, or the identity if it lies past the end.
  Partial term_of(const Element& element, const Fold& fold, Term term);
  /// Combines the terms of all elements. Every member gets the result.
  Partial fold_row(const Fold& fold, Term term);
  TeamResult fold_members(const Fold& fold, const Partial& own, bool wants_before = false);

  /// Leaves this part's result for the next launch.
  void save_part(const Partial& partial);
  /// Combines the first `count` of those.
  Partial fold_parts(const Fold& fold, const Sym& count);

  /// The first element of the row.
  Value first_element();
  void store_element(const Element& element, Value value);
  /// Stores a reduction's result.
  void store_row(Value value);

 private:
  using Visit = FunctionRef<void(const Index&)>;

  void at_position(const Sym& position, Visit visit);
  void at_row(Visit visit);
  Batch batch_at(const Sym& number) const;
  void load_batch(Batch& batch);
  void if_stores(const Sym& position, const Sym& end, FunctionRef<void()> body);
  std::vector<Value> places_of_part(const Partial& like, const Sym& part);

  Sym member_;
  Sym part_;
  /// The team's number, and the same kept in range.
  Sym number_;
  Sym row_;
  Range batches_;
  Batch kept_;
  SideValues row_sides_;
  std::vector<Buffer> parts_;
};

}  // namespace fusee::kernel::simt
