// The distinct elements or slices of a tensor, and how often each occurs.

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/counted.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// So many bins take no time to speak of, however few the elements are.
constexpr int64_t free_bins = 4096;

Tensor flat(const Tensor& x) { return reshape(x, {x.numel()}); }
Tensor no_integers() { return full({DType::i64, {0}}, 0); }

Tensor stable_order(const Tensor& vector) { return operators().at("aten::argsort").call(vector, 0, false); }

/// Of integers, which may be none. The result has one element.
Tensor extreme(const Tensor& vector, const std::string& kind) {
  return reduce(concat({vector, full({DType::i64, {1}}, identity_of(kind, DType::i64))}, 0), {0}, kind);
}

Tensor count_into(const Sym& bins, const Tensor& places, const Tensor& amounts) {
  const Tensor zeros = full({amounts.dtype(), {bins}}, 0);
  return places.numel() == 0 ? zeros : scatter(zeros, amounts, {places}, "sum");
}

/// The first of each run of equal rows, each row's run, and the runs' lengths.
Tensors runs_of(const Tensor& rows) {
  const Sym& count = rows.size(0);
  if (count == 0) return {rows, no_integers(), no_integers()};
  const Tensor differs = not_equal(widen(rows), widen(take(rows, 0, maximum(iota(count) - 1, 0))));
  const Tensor is_first = equal(iota(count), 0) | (rows.rank() == 1 ? differs : flat(reduce(differs, {1}, "max")));
  const Tensor starts = nonzero_positions(is_first);
  const Tensor ends = slice(concat({starts, full({DType::i64, {1}}, count)}, 0), 0, 1, starts.size(0));
  return {take(rows, 0, starts), running_sum(cast(is_first, DType::i64)) - 1, ends - starts};
}

/// The same for all rows, given the order that sorts them.
Tensors distinct_in_order(const Tensor& rows, const Tensor& order) {
  if (rows.size(0) == 0) return runs_of(rows);
  const Tensors runs = runs_of(take(rows, 0, order));
  return {runs[0], scatter(runs[1], runs[1], {order}, replacing), runs[2]};
}

Tensors distinct_by_counting(const Tensor& integers, const Tensor& lowest, const Sym& span) {
  const Tensor bins = integers - lowest;
  const Tensor counts = count_into(span, bins, full(bins.type, 1));
  const Tensor is_present = less(0, counts);
  const Tensor present = nonzero_positions(is_present);
  return {present + lowest, take(running_sum(cast(is_present, DType::i64)) - 1, 0, bins), take(counts, 0, present)};
}

Tensors distinct_elements(const Tensor& vector) {
  const auto by_sorting = [&] { return distinct_in_order(vector, stable_order(vector)); };
  if (vector.dtype() == DType::boolean || vector.dtype() > DType::i64 || vector.numel() == 0) return by_sorting();
  // Integers that lie close together are counted, which is quicker. A difference that overflows is negative.
  const Tensor integers = cast(vector, DType::i64);
  const Tensor lowest = extreme(integers, "min");
  const Tensor distance = maximum(extreme(integers, "max"), lowest) - lowest;
  const Tensor is_dense = less_equal(0, distance) & less_equal(distance, vector.size(0) + free_bins);
  const Sym span = read_number(where(is_dense, distance + 1, 0), {free_bins, 0});
  const auto by_counting = [&] {
    Tensors results = distinct_by_counting(integers, lowest, span);
    results[0] = cast(results[0], vector.dtype());
    return results;
  };
  return branch(span - 1, by_counting, by_sorting);
}

Tensors as_asked(const Tensor& x, const Tensors& results, bool gives_inverse, bool gives_counts) {
  return {results[0], gives_inverse ? reshape(results[1], x.sizes()) : no_integers(),
          gives_counts ? results[2] : no_integers()};
}

Tensors unique(const Tensor& x, Ignored, bool gives_inverse, bool gives_counts) {
  return as_asked(x, distinct_elements(flat(x)), gives_inverse, gives_counts);
}

/// Sorts by the last column first. Each later sort is stable, and so keeps that order among its ties.
Tensor order_of_rows(const Tensor& rows) {
  const auto by_column = [](const Tensors& order, const Tensors& column) {
    return ScanResults{{take(order[0], 0, stable_order(take(column[0], 0, order[0])))}};
  };
  return scan(rows.size(1), {iota(rows.size(0))}, {transpose(rows, 0, 1)}, true, by_column).carried[0];
}

Tensors unique_slices(const Tensor& x, int dim, bool sorts, bool gives_inverse, bool gives_counts) {
  require<Unsupported>(x.rank() > 0, "a tensor of rank 0 has no slices");
  dim = wrap_dim(dim, x.rank());
  if (x.size(dim) == 0) return {x, no_integers(), no_integers()};
  Dims order = all_dims(x.rank());
  std::erase(order, dim);
  const Shape slice_sizes = pick(x.sizes(), order);
  require(assume_at_most(1, product(slice_sizes)), "slices without elements cannot be told apart");
  order.insert(order.begin(), dim);
  const Tensor rows = reshape(permute(x, order), {x.size(dim), product(slice_sizes)});
  const Tensors results = sorts ? distinct_in_order(rows, order_of_rows(rows)) : runs_of(rows);
  const Tensor slices = reshape(results[0], with_size(pick(x.sizes(), order), 0, results[0].size(0)));
  // The CPU's kernel gives both, whatever was asked.
  return {permute(slices, inverse_permutation(order)), gives_inverse || !follows_cuda() ? results[1] : no_integers(),
          gives_counts || !follows_cuda() ? results[2] : no_integers()};
}

Tensors unique_consecutive(const Tensor& x, bool gives_inverse, bool gives_counts, std::optional<int> dim) {
  return dim ? unique_slices(x, *dim, false, gives_inverse, gives_counts)
             : as_asked(x, runs_of(flat(x)), gives_inverse, gives_counts);
}

Tensor bincount(const Tensor& x, const std::optional<Tensor>& weights, const Sym& least_bins) {
  require(x.rank() == 1 && !is_float(x.dtype()), "bincount needs a vector of integers");
  require(assume_at_most(0, least_bins), "bincount needs a minlength that is not negative");
  require(!weights || (weights->rank() == 1 && assume_equal(weights->size(0), x.size(0))),
          "bincount needs one weight for each element");
  if (!weights && x.numel() == 0) return full({DType::i64, {least_bins}}, 0);
  const Tensor places = cast(x, DType::i64);
  // One pass finds both the largest element and a negative one.
  const Sym invalid = INT64_MAX;
  const Tensor needed = maximum(extreme(where(less(places, 0), invalid, places + 1), "max"), least_bins);
  const Sym bins =
      read_number(where(equal(needed, invalid), -1, needed),
                  {std::max<int64_t>(least_bins.hint(), 48), 0, "bincount only supports non-negative inputs"});
  if (!weights) return count_into(bins, places, full(places.type, 1));
  return count_into(bins, places,
                    reshape(cast(*weights, weights->dtype() == DType::f32 ? DType::f32 : DType::f64), x.sizes()));
}

}  // namespace

void define_unique(Registry& ops) {
  constexpr std::string_view flags = "bool return_inverse=False, bool return_counts=False";
  constexpr std::string_view results = "(Tensor, Tensor, Tensor)";
  ops.composite(fmt::format("aten::_unique2(Tensor self, bool sorted=True, {}) -> {}", flags, results), unique);
  ops.composite(fmt::format("aten::unique_dim(Tensor self, int dim, bool sorted=True, {}) -> {}", flags, results),
                [](const Tensor& x, int dim, Ignored, bool gives_inverse, bool gives_counts) {
                  return unique_slices(x, dim, true, gives_inverse, gives_counts);
                });
  ops.composite(fmt::format("aten::unique_consecutive(Tensor self, {}, int? dim=None) -> {}", flags, results),
                unique_consecutive);
  ops.composite("aten::bincount(Tensor self, Tensor? weights=None, SymInt minlength=0) -> Tensor", bincount);
}

}  // namespace fusee
