#include "kernel/gpu/attention_results.h"

#include <algorithm>
#include <cmath>

namespace fusee::kernel::simt {
namespace {

/// The loads for this many splits are under way together.
constexpr int64_t splits_per_round = 8;

}  // namespace

AttentionResults::AttentionResults(Block& out, const AttentionOperands& operands, const Sym& splits)
    : splits(splits),
      out_(out),
      operands_(operands),
      pitch_(round_up(operands.features, out.target.lanes(compute_type(operands.dtype)))) {
  if (splits == 1) return;
  const Sym lines = product(operands.batch) * operands.rows * splits;
  highest_ = out.scratch(compute_type(operands.dtype), lines);
  totals_ = out.scratch(highest_.dtype, lines);
  sums_ = out.scratch(highest_.dtype, lines * pitch_);
}

void AttentionResults::for_features(const Sym& row, const Sym& number, int lanes,
                                    FunctionRef<void(const Sym&, const Sym&)> body) const {
  out_.within(row, operands_.rows, [&](const Sym& own_row) {
    out_.within(number, ceil_div(operands_.features, lanes), [&](const Sym& own_number) {
      out_.one_vector(own_number, whole(operands_.features), lanes,
                      [&](const Sym& feature) { body(own_row, feature); });
    });
  });
}

Sym AttentionResults::line_of(const Index& batch, const Sym& row, const Sym& split) const {
  return (offset_of(batch, contiguous_strides(operands_.batch)) * operands_.rows + row) * splits + split;
}

void AttentionResults::store_result(const Index& index, const PartialAttention& all) const {
  const Value zero = all.total.like(0);
  Value factor = all.total.like(1) / all.total;
  if (operands_.zeroes_masked_rows()) factor = select(equal(all.total, zero), zero, factor);
  out_.store_anchor(index, all.sums * factor);
}

void AttentionResults::deliver(const Index& batch, const Sym& row, const Sym& number, const Sym& split,
                               const PartialAttention& part) const {
  for_features(row, number, part.sums.lanes(), [&](const Sym& own_row, const Sym& feature) {
    const Value sums = out_.lanes() == 1 ? extract(part.sums, 0) : part.sums;
    const auto finish = [&] {
      store_result(operands_.result_index(batch, own_row, feature), {part.highest, part.total, sums});
    };
    const auto set_aside = [&] {
      const Sym line = line_of(batch, own_row, split);
      out_.write(sums_, line * pitch_ + feature, sums);
      store(out_.address(highest_, line), part.highest, out_.is_less(number, 1));
      store(out_.address(totals_, line), part.total, out_.is_less(number, 1));
    };
    if (splits.is_constant()) return splits == 1 ? finish() : set_aside();
    out_.branch(out_.is_less(splits, 2), finish, set_aside);
  });
}

void AttentionResults::combine_splits() const {
  const int lanes = operands_.features == 1 ? 1 : out_.target.lanes(sums_.dtype);
  const Sym vectors = ceil_div(operands_.features, lanes);
  Shape grid = operands_.batch;
  grid.insert(grid.begin(), min(splits - 1, 1));
  grid.push_back(ceil_div(operands_.rows * vectors, out_.threads));
  const Index place = out_.block_in(grid);
  const Index batch(place.begin() + 1, place.end() - 1);
  const Sym flat = place.back() * out_.threads + out_.thread_in({out_.threads})[0];
  const int64_t count = splits.is_constant() ? std::min(splits.constant(), splits_per_round) : splits_per_round;

  for_features(flat / vectors, flat % vectors, lanes, [&](const Sym& row, const Sym& feature) {
    const Value lowest = out_.number(-INFINITY, sums_.dtype);
    const Variable highest(lowest);
    const Variable total(lowest.like(0));
    const Variable sums(splat(lowest.like(0), lanes));
    out_.loop(whole(ceil_div(splits, count)), [&](const Sym& round) {
      std::vector<PartialAttention> parts{{highest.get(), total.get(), sums.get()}};
      for (int64_t i = 0; i < count; ++i) {
        const Sym line = line_of(batch, row, out_.clamped(round * count + i, splits));
        const auto scalar = [&](const Buffer& buffer) { return load(out_.address(buffer, line), {buffer.dtype}); };
        parts.push_back({select(out_.is_less(round * count + i, splits), scalar(highest_), lowest), scalar(totals_),
                         out_.read(sums_, line * pitch_ + feature)});
      }
      const PartialAttention all = merged(parts);
      highest.set(all.highest);
      total.set(all.total);
      sums.set(all.sums);
    });
    store_result(operands_.result_index(batch, row, feature), {highest.get(), total.get(), sums.get()});
  });
}

}  // namespace fusee::kernel::simt
