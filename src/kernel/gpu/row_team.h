#pragma once

#include "kernel/fusion/row_statistics.h"
#include "kernel/gpu/fold.h"
#include "kernel/gpu/row_schedule.h"

namespace fusee::kernel::simt {

/// The threads that share a row, or a group of a row, as one of them sees it.
struct Team {
  int size = 1;
  Sym member;
  /// Which row, or vector of rows. Teams past the last one repeat it.
  Sym row;
  std::optional<Sym> group;
  /// False in a team that only repeats another's work. Empty if there is no such team.
  Mask stores;
};

/// A row that the schedule cuts into parts takes two launches. The first only saves each part's total.
struct Split {
  bool saves_parts = false;
  /// The part that this block takes, if it takes only one.
  std::optional<Sym> part;
};

/// A thread's share of the passes over one statistic's row.
///
/// Threads past the end of the row read its last element again. Loads then need no branch and are all under way
/// together, and every thread reaches every barrier.
class RowTeam final : public Row {
 public:
  struct Element {
    /// It may lie past the end.
    Sym position;
    Value x;
    /// Each lane's position in the row, if the statistic gives positions.
    Value at;
    SideValues sides;
  };
  using Batch = std::vector<Element>;

  RowTeam(Block& out, const RowPart& part, const RowLoops& loops, const RowSchedule& schedule, const Team& team,
          const Split& split);

  Block& out;
  const Node& node;
  const RowSchedule& schedule;
  const Split& split;

  Partial fold(const Fold& how, Term term) override;
  void exponentiate(Value highest) override { highest_ = highest; }
  std::optional<Value> quick_centre() override;

  /// The lanes of a whole row's result.
  int rows_at_once() const { return schedule.along ? 1 : schedule.lanes; }
  /// One pass over the row. A row that fits is loaded only once.
  void for_each_batch(FunctionRef<void(const Batch&)> visit);
  /// An element's term, or the identity if it lies past the end.
  Partial term_of(const Element& element, const Fold& fold, Term term);
  TeamResult fold_members(const Fold& fold, const Partial& own, bool wants_before = false);
  /// Combines the first `count` of the parts that the launch before has saved.
  Partial fold_parts(const Fold& fold, const Sym& count);

  void store_element(const Element& element, Value value);
  /// Stores the anchor's results through its epilogue.
  void store_results(const Evaluator::Statistic& result);

 private:
  using Visit = FunctionRef<void(const Index&)>;

  Index index_at(const Sym& row, const Sym& position) const;
  void at_position(const Sym& position, Visit visit);
  void at_row(Visit visit);
  Batch batch_at(const Sym& number) const;
  void load_batch(Batch& batch);
  void load_ahead();
  Value current(const Element& element) const;
  Partial fold_row(const Fold& fold, Term term);
  void if_stores(const Sym& position, const Sym& end, FunctionRef<void()> body);
  std::vector<Value> places_of_part(const Partial& like, const Sym& part);

  const Shape& rows_;
  const RowLoops& loops_;
  const Team& team_;
  Range batches_;
  Batch kept_;
  SideValues row_sides_;
  std::vector<Buffer> parts_;
  std::optional<Value> highest_;
};

/// Computes and stores a row of the `scan` that is the group's anchor.
void scan(RowTeam& row);

}  // namespace fusee::kernel::simt
