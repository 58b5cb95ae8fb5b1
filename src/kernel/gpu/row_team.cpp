#include "kernel/gpu/row_team.h"

#include <algorithm>
#include <numbers>

#include "kernel/fusion/row_space.h"
#include "kernel/ir/math.h"

namespace fusee::kernel::simt {
namespace {

/// Beyond so many elements a thread, the epilogue's operands would take the registers of other threads.
constexpr int most_values_with_sides = 16;
/// Deviations from a row's first element have a variance that is good to its length times f32's precision. Up to this
/// length, a result in half precision cannot tell.
constexpr int64_t longest_without_mean = 2048;

}  // namespace

RowTeam::RowTeam(Block& out, const RowPart& part, const RowLoops& loops, const RowSchedule& schedule, const Team& team,
                 const Split& split)
    : out(out),
      node(*loops.node),
      schedule(schedule),
      split(split),
      rows_(part.rows),
      loops_(loops),
      team_(team),
      batches_(whole(schedule.batches())) {
  if (split.part) batches_ = piece(*split.part, ceil_div(batches_.extent, schedule.parts), batches_.extent);
  if (schedule.fits) load_ahead();
}

Index RowTeam::index_at(const Sym& row, const Sym& position) const {
  Index place = unflatten(row, rows_);
  if (team_.group) place.push_back(*team_.group);
  return loops_.index_at(place, unflatten(position, loops_.extents));
}

void RowTeam::at_position(const Sym& position, Visit visit) {
  if (schedule.along)
    return out.one_vector(position, whole(loops_.length()), schedule.lanes,
                          [&](const Sym& element) { visit(index_at(team_.row, element)); });
  out.one_vector(team_.row, whole(product(rows_)), schedule.lanes,
                 [&](const Sym& row) { visit(index_at(row, position)); });
}

void RowTeam::at_row(Visit visit) { schedule.along ? visit(index_at(team_.row, 0)) : at_position(0, visit); }

RowTeam::Batch RowTeam::batch_at(const Sym& number) const {
  // A scan's members each take a run of positions, so that the team has to meet only once for each batch.
  const bool in_runs = node.op == Prim::scan;
  Batch batch;
  for (int step = 0; step < schedule.steps; ++step)
    batch.push_back({number * (schedule.team * schedule.steps) +
                     (in_runs ? team_.member * schedule.steps + step : step * schedule.team + team_.member)});
  return batch;
}

void RowTeam::load_batch(Batch& batch) {
  for (Element& element : batch)
    at_position(out.clamped(element.position, schedule.positions), [&](const Index& index) {
      element.x = splat(out.evaluate(node.operands[0], index), schedule.lanes);
      if (node.type.dtype == DType::i64)
        element.at = splat(out.position_of(position_in_row(node, index)), schedule.lanes);
    });
}

/// Loads the row, and what its epilogue needs, in one trip to memory. Weights come even before the kernel waits for
/// its predecessor.
void RowTeam::load_ahead() {
  kept_ = batch_at(0);
  if (&node != out.group.anchor) return load_batch(kept_);
  const auto load_sides = [&](bool settled) {
    if (node.op == Prim::reduce)
      return at_row([&](const Index& index) { out.evaluate_sides(index, settled, row_sides_); });
    if (schedule.steps * schedule.lanes > most_values_with_sides) return;
    for (Element& element : kept_)
      at_position(out.clamped(element.position, schedule.positions),
                  [&](const Index& index) { out.evaluate_sides(index, settled, element.sides); });
  };
  load_sides(true);
  out.await_predecessor();
  load_batch(kept_);
  load_sides(false);
}

void RowTeam::for_each_batch(FunctionRef<void(const Batch&)> visit) {
  if (schedule.fits) return visit(kept_);
  out.loop(batches_, [&](const Sym& number) {
    Batch batch = batch_at(number);
    load_batch(batch);
    visit(batch);
  });
}

/// In a row that fits, the device's compiler sees that the passes want the same powers.
Value RowTeam::current(const Element& element) const {
  if (!highest_) return element.x;
  const Value exponents = element.x - *highest_;
  if (exponents.dtype() != DType::f32 || !is_half(out.group.root().type.dtype)) return exp_of_negative(exponents);
  const Value binary = exponents * std::numbers::log2e;
  std::vector<Value> powers;
  for (int lane = 0; lane < binary.lanes(); ++lane)
    powers.push_back(out.intrinsic(Intrinsic::quick_exp2, {extract(binary, lane)}, {DType::f32}));
  return vector_of(powers);
}

Partial RowTeam::term_of(const Element& element, const Fold& fold, Term term) {
  Partial partial = term(current(element), element.at);
  for (Value& value : partial) value = splat(value, schedule.lanes);
  if (proves_at_most(element.position + 1, schedule.positions)) return partial;
  return select(out.is_less(element.position, schedule.positions), partial, fold.identity);
}

Partial RowTeam::fold(const Fold& how, Term term) {
  if (schedule.parts == 1) return fold_row(how, term);
  if (!split.saves_parts) return fold_parts(how, schedule.parts);
  const Partial total = fold_row(how, term);
  const std::vector<Value> places = places_of_part(total, *split.part);
  if_stores(team_.member, 1, [&] {
    for (size_t i = 0; i < total.size(); ++i) store(places[i], total[i]);
  });
  return total;
}

Partial RowTeam::fold_row(const Fold& fold, Term term) {
  const auto fold_batch = [&](const Batch& batch) {
    std::vector<Partial> terms;
    for (const Element& element : batch) terms.push_back(term_of(element, fold, term));
    return schedule.along ? fold_lanes(fold, fold_all(fold, terms)) : fold_all(fold, terms);
  };
  if (schedule.fits) return fold_members(fold, fold_batch(kept_)).total;

  const Running total(fold.identity, rows_at_once());
  if (!fold.drifts) {
    for_each_batch([&](const Batch& batch) { total.set(fold.combine(total.get(), fold_batch(batch))); });
    return fold_members(fold, total.get()).total;
  }
  const Running lost(fold.identity, rows_at_once());
  const Fold exact = compensated_sum(out, node.type.dtype);
  for_each_batch([&](const Batch& batch) {
    const Partial terms = fold_batch(batch);
    Partial totals = total.get();
    Partial losses = lost.get();
    for (size_t i = 0; i < terms.size(); ++i) {
      const Partial sum = exact.combine({totals[i], losses[i]}, {terms[i], exact.identity[1]});
      std::tie(totals[i], losses[i]) = std::pair(sum[0], sum[1]);
    }
    total.set(totals);
    lost.set(losses);
  });
  Partial own = total.get();
  std::ranges::transform(own, lost.get(), own.begin(), [](Value sum, Value loss) { return corrected({sum, loss}); });
  return fold_members(fold, own).total;
}

TeamResult RowTeam::fold_members(const Fold& fold, const Partial& own, bool wants_before) {
  return fold_team(out, fold, own, schedule.team, schedule.along ? 1 : out.threads / schedule.team, wants_before);
}

std::vector<Value> RowTeam::places_of_part(const Partial& like, const Sym& part) {
  while (parts_.size() < like.size())
    parts_.push_back(out.scratch(like[parts_.size()].dtype(), schedule.teams * schedule.parts * rows_at_once()));
  std::vector<Value> places;
  for (const Buffer& buffer : parts_)
    places.push_back(out.address(buffer, (part * schedule.teams + team_.row) * rows_at_once()));
  return places;
}

Partial RowTeam::fold_parts(const Fold& fold, const Sym& count) {
  std::vector<Partial> partials;
  for (int first = 0; first < schedule.parts; first += schedule.team) {
    Partial saved;
    for (Value place : places_of_part(fold.identity, out.clamped(first + team_.member, schedule.parts)))
      saved.push_back(load(place, {fold.identity[saved.size()].dtype(), rows_at_once()}));
    partials.push_back(select(out.is_less(first + team_.member, count), saved, fold.identity));
  }
  return fold_members(fold, fold_all(fold, partials)).total;
}

std::optional<Value> RowTeam::quick_centre() {
  if (!is_half(out.group.root().type.dtype) || !schedule.fits || !proves_at_most(loops_.length(), longest_without_mean))
    return std::nullopt;
  Value first;
  at_row([&](const Index& index) { first = out.evaluate(node.operands[0], index); });
  return first;
}

void RowTeam::if_stores(const Sym& position, const Sym& end, FunctionRef<void()> body) {
  if (proves_at_most(position + 1, end) && !team_.stores) return body();
  const Value is_inside = out.is_less(position, end);
  out.when(team_.stores ? is_inside & *team_.stores : is_inside, body);
}

void RowTeam::store_element(const Element& element, Value value) {
  if_stores(element.position, schedule.positions, [&] {
    at_position(out.clamped(element.position, schedule.positions),
                [&](const Index& index) { out.store_anchor(index, value, element.sides); });
  });
}

void RowTeam::store_results(const Evaluator::Statistic& result) {
  if (node.op == Prim::reduce)
    return if_stores(team_.member, 1,
                     [&] { at_row([&](const Index& index) { out.store_anchor(index, result({}), row_sides_); }); });
  for_each_batch([&](const Batch& batch) {
    for (const Element& element : batch) store_element(element, result(current(element)));
  });
}

}  // namespace fusee::kernel::simt
