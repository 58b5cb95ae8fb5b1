// Each thread scans a run of elements, its team scans the runs' totals, and a running total passes from batch to batch.
// A row that is cut into parts takes two launches: one totals each part, and the other starts from those totals.

#include "kernel/gpu/row_team.h"

namespace fusee::kernel::simt {
namespace {

/// Sums of floating-point numbers carry their rounding errors: where terms cancel, a running sum is much smaller than
/// the partial sums that it is made of.
Fold scan_fold(RowTeam& row) {
  const Fold plain = fold_for(row.out, row.node.kind(), row.node.type.dtype);
  return plain.drifts ? compensated_sum(row.out, row.node.type.dtype) : plain;
}

Partial term_for(const Fold& fold, Value element) {
  Partial term = fold.identity;
  term[0] = element;
  return term;
}

/// The running results within this thread's run, one for each element that follows another in the row.
std::vector<Partial> scan_run(RowTeam& row, const Fold& fold, const RowTeam::Batch& batch) {
  std::vector<Partial> run;
  for (const RowTeam::Element& element : batch) {
    const Partial terms = row.term_of(element, fold, [&](Value x, Value) { return term_for(fold, x); });
    for (int lane = 0; lane < row.schedule.lanes / row.rows_at_once(); ++lane) {
      Partial term = terms;
      if (row.schedule.along)
        for (Value& value : term) value = extract(value, lane);
      run.push_back(run.empty() ? term : fold.combine(run.back(), term));
    }
  }
  return run;
}

}  // namespace

void scan(RowTeam& row) {
  const Fold fold = scan_fold(row);
  if (row.split.saves_parts) return void(row.fold(fold, [&](Value x, Value) { return term_for(fold, x); }));
  const Running carried(row.split.part ? row.fold_parts(fold, *row.split.part) : fold.identity, row.rows_at_once());
  row.for_each_batch([&](const RowTeam::Batch& batch) {
    const std::vector<Partial> run = scan_run(row, fold, batch);
    const TeamResult team = row.fold_members(fold, run.back(), true);
    const Partial start = fold.combine(carried.get(), team.before);
    auto next = run.begin();
    for (const RowTeam::Element& element : batch) {
      std::vector<Value> results;
      while (results.size() < run.size() / batch.size()) {
        const Partial result = fold.combine(start, *next++);
        results.push_back(result.size() == 2 ? corrected(result) : result[0]);
      }
      row.store_element(element, vector_of(results));
    }
    if (row.schedule.fits) return;
    carried.set(fold.combine(carried.get(), team.total));
    if (row.schedule.team > 1) row.out.barrier();
  });
}

}  // namespace fusee::kernel::simt
