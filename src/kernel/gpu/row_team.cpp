#include "kernel/gpu/row_team.h"

#include <algorithm>

namespace fusee::kernel::simt {
namespace {

/// Beyond so many elements a thread, the epilogue's operands would take the registers of other threads.
constexpr int most_values_with_sides = 16;

}  // namespace

RowTeam::RowTeam(const Group& group, const Target& target, const RowSpace& space, const RowSchedule& schedule,
                 bool in_parts)
    : Block(group, target, schedule.threads), space(space), schedule(schedule), batches_(whole(schedule.batches())) {
  const int teams = threads / schedule.team;
  const Index thread = thread_in(schedule.along ? Shape{teams, schedule.team} : Shape{schedule.team, teams});
  const Index block = block_in({in_parts ? schedule.parts : 1, ceil_div(schedule.teams, teams)});
  member_ = bind(position_of(thread[schedule.along ? 1 : 0]), schedule.team);
  part_ = block[0];
  number_ = block[1] * teams + bind(position_of(thread[schedule.along ? 0 : 1]), teams);
  row_ = clamped(number_, schedule.teams);
  if (in_parts && schedule.parts > 1)
    batches_ = piece(part_, ceil_div(batches_.extent, schedule.parts), batches_.extent);
}

void RowTeam::at_position(const Sym& position, Visit visit) {
  if (schedule.along)
    return one_vector(position, whole(space.length), schedule.lanes,
                      [&](const Sym& element) { visit(space.index_at(row_, element)); });
  one_vector(row_, whole(product(space.across.extents)), schedule.lanes,
             [&](const Sym& row) { visit(space.index_at(row, position)); });
}

void RowTeam::at_row(Visit visit) { schedule.along ? visit(space.index_at(row_, 0)) : at_position(0, visit); }

RowTeam::Batch RowTeam::batch_at(const Sym& number) const {
  // A scan's members each take a run of positions, so that the team has to meet only once for each batch.
  const bool in_runs = space.anchor.op == Prim::scan;
  Batch batch;
  for (int step = 0; step < schedule.steps; ++step)
    batch.push_back({number * (schedule.team * schedule.steps) +
                     (in_runs ? member_ * schedule.steps + step : step * schedule.team + member_)});
  return batch;
}

void RowTeam::load_batch(Batch& batch) {
  for (Element& element : batch)
    at_position(clamped(element.position, schedule.positions), [&](const Index& index) {
      element.x = splat(evaluate(space.operand, index), schedule.lanes);
      if (space.anchor.type.dtype == DType::i64)
        element.at = splat(position_of(space.position_in_row(index)), schedule.lanes);
    });
}

void RowTeam::load_ahead() {
  if (!schedule.fits) return;
  kept_ = batch_at(0);
  const auto load_sides = [&](bool settled) {
    if (space.anchor.op == Prim::reduce)
      return at_row([&](const Index& index) { evaluate_sides(index, settled, row_sides_); });
    if (schedule.steps * schedule.lanes > most_values_with_sides) return;
    for (Element& element : kept_)
      at_position(clamped(element.position, schedule.positions),
                  [&](const Index& index) { evaluate_sides(index, settled, element.sides); });
  };
  load_sides(true);
  await_predecessor();
  load_batch(kept_);
  load_sides(false);
}

void RowTeam::for_each_batch(FunctionRef<void(const Batch&)> visit) {
  if (schedule.fits) return visit(kept_);
  loop(batches_, [&](const Sym& number) {
    Batch batch = batch_at(number);
    load_batch(batch);
    visit(batch);
  });
}

Partial RowTeam::term_of(const Element& element, const Fold& fold, Term term) {
  Partial partial = term(element);
  for (Value& value : partial) value = splat(value, schedule.lanes);
  if (proves_at_most(element.position + 1, schedule.positions)) return partial;
  return select(is_less(element.position, schedule.positions), partial, fold.identity);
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
  const Fold exact = compensated_sum(*this, space.dtype);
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
  return fold_team(*this, fold, own, schedule.team, schedule.along ? 1 : threads / schedule.team, wants_before);
}

std::vector<Value> RowTeam::places_of_part(const Partial& like, const Sym& part) {
  while (parts_.size() < like.size())
    parts_.push_back(scratch(like[parts_.size()].dtype(), schedule.teams * schedule.parts * rows_at_once()));
  std::vector<Value> places;
  for (const Buffer& buffer : parts_)
    places.push_back(address(buffer, (part * schedule.teams + row_) * rows_at_once()));
  return places;
}

void RowTeam::save_part(const Partial& partial) {
  const std::vector<Value> places = places_of_part(partial, part_);
  if_stores(member_, 1, [&] {
    for (size_t i = 0; i < partial.size(); ++i) store(places[i], partial[i]);
  });
}

Partial RowTeam::fold_parts(const Fold& fold, const Sym& count) {
  std::vector<Partial> partials;
  for (int first = 0; first < schedule.parts; first += schedule.team) {
    Partial saved;
    for (Value place : places_of_part(fold.identity, clamped(first + member_, schedule.parts)))
      saved.push_back(load(place, {fold.identity[saved.size()].dtype(), rows_at_once()}));
    partials.push_back(select(is_less(first + member_, count), saved, fold.identity));
  }
  return fold_members(fold, fold_all(fold, partials)).total;
}

Value RowTeam::first_element() {
  Value first;
  at_row([&](const Index& index) { first = evaluate(space.operand, index); });
  return first;
}

void RowTeam::if_stores(const Sym& position, const Sym& end, FunctionRef<void()> body) {
  if (proves_at_most(position + 1, end) && proves_at_most(number_ + 1, schedule.teams)) return body();
  when(is_less(position, end) & is_less(number_, schedule.teams), body);
}

void RowTeam::store_element(const Element& element, Value value) {
  if_stores(element.position, schedule.positions, [&] {
    at_position(clamped(element.position, schedule.positions),
                [&](const Index& index) { store_anchor(index, value, element.sides); });
  });
}

void RowTeam::store_row(Value value) {
  if_stores(member_, 1, [&] { at_row([&](const Index& index) { store_anchor(index, value, row_sides_); }); });
}

}  // namespace fusee::kernel::simt
