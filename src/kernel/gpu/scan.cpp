// Each thread scans a run of elements, its team scans the runs' totals, and a running total passes from batch to batch.
// A row that is cut into parts takes two launches: one totals each part, and the other starts from those totals.

#include "kernel/gpu/row_team.h"
#include "kernel/gpu/templates.h"
#include "kernel/ir/math.h"

namespace fusee::kernel::simt {
namespace {

/// Sums of floating-point numbers carry their rounding errors: where terms cancel, a running sum is much smaller than
/// the partial sums that it is made of.
Fold fold_for(RowTeam& out) {
  const DType dtype = out.space.dtype;
  if (out.space.anchor.kind() == "prod") return fold_by(out.number(1, dtype), std::multiplies());
  if (out.space.anchor.kind() == "max") return fold_by(extreme_of(out, dtype, false), maximum);
  return is_float(dtype) ? compensated_sum(out, dtype) : sums(out, dtype);
}

Partial term_for(const Fold& fold, const RowTeam::Element& element) {
  Partial term = fold.identity;
  term[0] = element.x;
  return term;
}

/// The running results within this thread's run, one for each element that follows another in the row.
std::vector<Partial> scan_run(RowTeam& out, const Fold& fold, const RowTeam::Batch& batch) {
  std::vector<Partial> run;
  for (const RowTeam::Element& element : batch) {
    const Partial terms = out.term_of(element, fold, [&](const auto& own) { return term_for(fold, own); });
    for (int lane = 0; lane < out.schedule.lanes / out.rows_at_once(); ++lane) {
      Partial term = terms;
      if (out.schedule.along)
        for (Value& value : term) value = extract(value, lane);
      run.push_back(run.empty() ? term : fold.combine(run.back(), term));
    }
  }
  return run;
}

void scan(RowTeam& out) {
  const Fold fold = fold_for(out);
  out.load_ahead();
  const Running carried(out.schedule.parts > 1 ? out.fold_parts(fold, out.part()) : fold.identity, out.rows_at_once());
  out.for_each_batch([&](const RowTeam::Batch& batch) {
    const std::vector<Partial> run = scan_run(out, fold, batch);
    const TeamResult team = out.fold_members(fold, run.back(), true);
    const Partial start = fold.combine(carried.get(), team.before);
    auto next = run.begin();
    for (const RowTeam::Element& element : batch) {
      std::vector<Value> results;
      while (results.size() < run.size() / batch.size()) {
        const Partial result = fold.combine(start, *next++);
        results.push_back(result.size() == 2 ? corrected(result) : result[0]);
      }
      out.store_element(element, vector_of(results));
    }
    if (out.schedule.fits) return;
    carried.set(fold.combine(carried.get(), team.total));
    if (out.schedule.team > 1) out.barrier();
  });
}

}  // namespace

Kernels generate_scan(const Group& group, const Target& target) {
  const RowSpace space(group, target);
  const RowSchedule schedule = schedule_rows(space, group, target);
  Kernels kernels;
  if (schedule.parts > 1) {
    RowTeam out(group, target, space, schedule, true);
    const Fold fold = fold_for(out);
    out.save_part(out.fold_row(fold, [&](const RowTeam::Element& element) { return term_for(fold, element); }));
    kernels.push_back(out.finish());
  }
  RowTeam out(group, target, space, schedule, true);
  scan(out);
  kernels.push_back(out.finish());
  return kernels;
}

}  // namespace fusee::kernel::simt
