#include "kernel/gpu/attention_tile.h"

#include <cmath>

#include "kernel/fusion/probe.h"
#include "kernel/gpu/fold.h"

namespace fusee::kernel::simt {

AttentionTile::AttentionTile(Block& out, const AttentionOperands& operands, const AttentionSchedule& schedule,
                             const Sym& splits)
    : out(out), operands(operands), schedule(schedule), results_(out, operands, splits) {
  const Sym row_tiles = ceil_div(operands.rows, schedule.rows);
  Shape grid = operands.batch;
  grid.insert(grid.end(), {splits, row_tiles, ceil_div(operands.features, schedule.features)});
  batch = out.block_in(grid);
  const Index place(batch.end() - 3, batch.end());
  batch.resize(operands.batch.size());
  split_ = place[0];
  // The last queries see the most keys, so their blocks start first.
  const Sym row_tile = operands.is_causal() ? out.bind(out.position_of(row_tiles - 1 - place[1]), row_tiles) : place[1];
  first_row = row_tile * schedule.rows;
  first_feature = place[2] * schedule.features;

  steps = whole(ceil_div(operands.keys, schedule.keys));
  if (splits != 1) {
    const Sym share = ceil_div(steps.extent, splits);
    steps = {split_ * share, min((split_ + 1) * share, steps.extent), steps.extent};
  }
  if (operands.is_causal()) steps.end = min(steps.end, ceil_div(first_row + schedule.rows, schedule.keys));
}

bool AttentionTile::mask_varies_by_row() const {
  const Node* mask = operands.mask(batch).node;
  const Probe probe(out, mask->sizes(), [&](Evaluator& trial, const Index& index) { trial.evaluate(mask, index); });
  return probe.depends_on(mask->rank() - 2);
}

Range AttentionTile::steps_in_reach() const {
  if (!schedule.finds_last_key) return steps;
  const MatrixOperand mask = operands.mask(batch);
  const Sym thread = out.thread_in({out.threads})[0];
  const auto turns = [&](const Sym& count) { return ceil_div(count * schedule.keys, out.threads); };
  const Variable reach(out.integer(0, DType::i32));
  out.loop(whole(mask_varies_by_row() ? min(operands.rows, schedule.rows) : 1), [&](const Sym& row) {
    const Sym own_row = out.clamped(first_row + row, operands.rows);
    out.loop({0, turns(max(steps.size(), 0)), turns(steps.extent)}, [&](const Sym& turn) {
      out.within(steps.begin * schedule.keys + turn * out.threads + thread, operands.keys, [&](const Sym& key) {
        const Value shown = out.evaluate(mask.node, mask.index(own_row, key));
        reach.set(select(shown, larger(reach.get(), as_i32(key / schedule.keys + 1)), reach.get()));
      });
    });
  });
  const Fold furthest = fold_by(out.integer(0, DType::i32), [](Value a, Value b) { return larger(a, b); });
  const Value end = fold_team(out, furthest, {reach.get()}, out.threads, 1).total[0];
  return {steps.begin, min(steps.end, out.bind(cast(end, out.position_type()), steps.extent + 1)), steps.extent};
}

Value AttentionTile::mask_entries(const Sym& row, const Sym& first_key, const KeySpread& keys) const {
  const MatrixOperand mask = operands.mask(batch);
  const Sym own_row = out.clamped(first_row + row, operands.rows);
  const int lanes = proves_multiple(operands.keys, keys.length) ? keys.length : 1;
  std::vector<Value> entries;
  for (int i = 0; i < keys.runs * keys.length; i += lanes) {
    const Sym key = first_key + i / keys.length * keys.stride + i % keys.length;
    const Value exists = out.is_less(key, operands.keys);
    out.one_vector(key / lanes, whole(operands.keys), lanes, [&](const Sym& column) {
      out.with_lanes(exists, [&] {
        const Value run = splat(out.evaluate(mask.node, mask.index(own_row, column)), lanes);
        for (int lane = 0; lane < lanes; ++lane) entries.push_back(extract(run, lane));
      });
    });
  }
  return vector_of(entries);
}

std::vector<AttentionTile::RowMask> AttentionTile::masks_of(const std::vector<Sym>& rows, const Sym& step,
                                                            const KeySpread& keys) const {
  const Sym first_key = step * schedule.keys + keys.first;
  std::vector<RowMask> masks(rows.size());
  if (operands.mask(batch).node != nullptr) {
    const bool varies = mask_varies_by_row();
    for (size_t i = 0; i < rows.size(); ++i)
      masks[i].entries = i == 0 || varies ? mask_entries(rows[i], first_key, keys) : masks[0].entries;
  }
  if (!operands.is_causal() && proves_multiple(operands.keys, schedule.keys)) return masks;
  std::vector<Value> distances;
  for (int i = 0; i < keys.runs * keys.length; ++i)
    distances.push_back(out.integer(i / keys.length * keys.stride + i % keys.length, out.position_type()));
  for (size_t i = 0; i < rows.size(); ++i) {
    const Sym end = operands.is_causal() ? min(operands.keys, first_row + rows[i] + 1) : operands.keys;
    masks[i].counts = vector_of(distances) < out.position_of(end - first_key);
  }
  return masks;
}

Value AttentionTile::scores_of(Value products, const RowMask& mask) const {
  Value scores = products * operands.scale();
  if (mask.entries)
    scores = mask.entries->dtype() == DType::boolean ? select(*mask.entries, scores, scores.like(operands.fill()))
                                                     : scores + cast(*mask.entries, scores.dtype());
  return mask.counts ? select(*mask.counts, scores, scores.like(-INFINITY)) : scores;
}

void AttentionTile::deliver(const Sym& row, const Sym& number, const PartialAttention& part) const {
  results_.deliver(batch, first_row + row, first_feature / part.sums.lanes() + number, split_, part);
}

}  // namespace fusee::kernel::simt
