#include "kernel/gpu/fold.h"

#include <algorithm>

namespace fusee::kernel::simt {
namespace {

/// Each thread reads so many others' results after a barrier: two rounds serve a usual block.
constexpr int widest_round = 16;

Value exchanged(Block& out, Value value, Value lane) {
  std::vector<Value> scalars;
  for (int i = 0; i < value.lanes(); ++i)
    scalars.push_back(out.intrinsic(Intrinsic::exchange, {extract(value, i), lane}, {value.dtype()}));
  return vector_of(scalars);
}

/// Combines `count` threads that are `stride` apart, through shared memory.
void fold_round(Block& out, const Fold& fold, TeamResult& result, Value thread, int count, int stride) {
  const int lanes = result.total[0].lanes();
  const auto bytes_of = [&](Value value) { return static_cast<int>(lanes * byte_size(value.dtype())); };
  const auto alignment_of = [&](Value value) { return std::min(bytes_of(value), out.target.vector_bytes); };
  std::vector<Value> tables;
  const auto place = [&](size_t i, Value owner) {
    return advance(tables[i], cast(owner * bytes_of(result.total[i]), DType::i64));
  };
  for (Value value : result.total) {
    tables.push_back(out.shared(value.dtype(), int64_t{out.threads} * lanes).base);
    store(place(tables.size() - 1, thread), value, {}, alignment_of(value));
  }
  out.barrier();

  const Value first = thread & thread.like(~((count - 1) * stride));
  const auto result_of = [&](Value owner) {
    Partial partial;
    for (Value own : result.total)
      partial.push_back(load(place(partial.size(), owner), own.type(), {}, false, alignment_of(own)));
    return partial;
  };
  if (result.before.empty() && count * lanes <= widest_round) {
    std::vector<Partial> partials;
    for (int i = 0; i < count; ++i) partials.push_back(result_of(first + i * stride));
    result.total = fold_all(fold, partials);
    return;
  }
  const Running total(fold.identity, lanes);
  const Running before(result.before, lanes);
  out.repeat(thread.like(0), thread.like(count), [&](Value i) {
    const Value owner = first + i * stride;
    const Partial other = result_of(owner);
    total.set(fold.combine(total.get(), other));
    if (!result.before.empty()) before.set(select(owner < thread, fold.combine(before.get(), other), before.get()));
  });
  result = {total.get(), before.get()};
}

}  // namespace

Fold compensated_sum(Builder& out, DType dtype) {
  return {Partial(2, out.number(0, dtype)), [](const Partial& a, const Partial& b) {
            const Value sum = a[0] + b[0];
            const Value from_b = sum - a[0];
            const Value lost = (a[0] - (sum - from_b)) + (b[0] - from_b);
            return Partial{sum, a[1] + b[1] + lost};
          }};
}

// An infinite sum leaves NaN as its loss.
Value corrected(const Partial& sum) { return select(is_nan(sum[1]), sum[0], sum[0] + sum[1]); }

TeamResult fold_team(Block& out, const Fold& fold, Partial own, int team, int stride, bool wants_before) {
  TeamResult result{std::move(own), wants_before ? fold.identity : Partial()};
  const Value thread = out.intrinsic(Intrinsic::thread, {}, {DType::i32});
  const int end = team * stride;
  for (; out.gpu.has_warps && stride < std::min(end, warp_size); stride *= 2) {
    const Value partner = (thread ^ thread.like(stride)) & thread.like(warp_size - 1);
    const Partial other = each_of(result.total, [&](Value value) { return exchanged(out, value, partner); });
    if (wants_before)
      result.before = select(equal(thread & thread.like(stride), thread.like(0)), result.before,
                             fold.combine(other, result.before));
    result.total = fold.combine(result.total, other);
  }
  for (; stride < end; stride *= widest_round)
    fold_round(out, fold, result, thread, std::min(end / stride, widest_round), stride);
  return result;
}

}  // namespace fusee::kernel::simt
