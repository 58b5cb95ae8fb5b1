// A GPU adds to one place with atomics, so the rounding depends on the order of its threads. Here the values are
// sorted by their place, a segmented scan sums each run of equal places, and only a run's last element carries the sum.
// The others add -0.0, which changes nothing in any order. Products and extremes have no atomics, and go the same way,
// but there the last element writes its result, and the others write to a spare place.

#include "ops/ordered_sums.h"

#include <algorithm>

#include "dispatch/trace.h"
#include "graph/index_values.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

/// Each launch of the scan sums so many partial sums.
constexpr int64_t radix = 8;
/// A GPU sorts no more.
constexpr int64_t longest_run = int64_t{1} << 30;

/// The rows of a matrix at `rows`, which has a column for each of its own or one for all.
Tensor rows_at(const Tensor& matrix, const Tensor& rows) {
  Shape sizes = rows.sizes();
  sizes.back() = matrix.size(1);
  return gather(matrix, {broadcast_to(rows, sizes), positions(sizes, rows.rank() - 1)});
}

/// Running folds down each column, which start again wherever the sorted `places` change.
Tensor segmented_scan(Tensor values, const Tensor& places, const std::string& kind) {
  const Sym length = values.size(0);
  for (int64_t distance = 1; distance < (length.is_constant() ? length.constant() : longest_run); distance *= radix) {
    const Tensor earlier = placed_at(iota(length), 0, 3) - placed_at(iota(radix), 1, 3) * Sym(distance);
    const Tensor clamped = maximum(earlier, 0);
    const Tensor is_in_run = less_equal(0, earlier) & equal(rows_at(places, clamped), unsqueeze(places, 1));
    const Tensor terms = where(is_in_run, rows_at(values, clamped), identity_of(kind, values.dtype()));
    values = squeeze(reduce(terms, {1}, kind), {1});
  }
  return values;
}

/// Combines `values` with the elements of `x` at `indices`, which are distinct where `counts` holds.
Tensor combine_once(const Tensor& x, const Tensor& values, Tensors indices, const Tensor& counts, int spare_dim,
                    const std::string& kind) {
  if (kind == "sum") return scatter(x, where(counts, values, -0.0), std::move(indices), kind);
  const Prim op = kind == "prod" ? Prim::mul : kind == "max" ? Prim::maximum : Prim::minimum;
  const Tensor results = elementwise(op, gather(x, indices), values);
  const Sym& spare = x.size(spare_dim);
  indices[spare_dim] = where(counts, indices[spare_dim], spare);
  return slice(scatter(pad(x, spare_dim, 0, 1, 0), results, std::move(indices), replacing), spare_dim, 0, spare);
}

}  // namespace

Tensor scatter_in_order(const Tensor& x, const Tensor& values, Tensors indices, const std::string& kind) {
  // Where an index is the element's own position along a dimension, elements that differ there never collide. Those
  // dimensions become the columns, and the others the rows that are sorted.
  const Index position = every_position(values.sizes());
  Dims columns;
  Dims from_data;
  for (int dim = 0; dim < x.rank(); ++dim) {
    const std::optional<Sym> value = index_value(*node_of(indices[dim]), position);
    const auto own = value ? std::ranges::find(position, *value) : position.end();
    own != position.end() ? columns.push_back(static_cast<int>(own - position.begin())) : from_data.push_back(dim);
  }
  Dims order = all_dims(values.rank());
  const auto is_row = [&](int dim) { return std::ranges::count(columns, dim) == 0; };
  const auto tail = std::ranges::stable_partition(order, is_row);
  columns.assign(tail.begin(), tail.end());
  const Shape sizes{product(pick(values.sizes(), Dims(order.begin(), tail.begin()))),
                    product(pick(values.sizes(), columns))};

  if (values.numel() == 0) return x;
  if (sizes[0] == 1) return combine_once(x, values, std::move(indices), full({DType::boolean, {}}, true), 0, kind);
  const auto as_matrix = [&](const Tensor& part) { return reshape(permute(part, order), sizes); };
  Tensor places = full({DType::i64, sizes}, 0);
  bool columns_agree = true;
  for (int dim : from_data) {
    places = places * x.size(dim) + as_matrix(indices[dim]);
    for (int column : columns) columns_agree = columns_agree && is_constant_along(node_of(indices[dim]), column);
  }
  if (columns_agree && assume_at_most(1, sizes[1])) places = slice(places, 1, 0, 1);
  const Tensor sorted = call_primitive(Prim::argsort, {places}, {Shape{0}, false});
  places = rows_at(places, sorted);
  const Tensor ends_run = not_equal(places, slice(pad(places, 0, 0, 1, -1), 0, 1, sizes[0]));
  const Tensor totals = segmented_scan(rows_at(as_matrix(values), sorted), places, kind);
  for (Tensor& index : indices) index = as_matrix(index);
  for (int dim : from_data) indices[dim] = rows_at(indices[dim], sorted);
  return combine_once(x, totals, std::move(indices), ends_run, from_data.empty() ? 0 : from_data[0], kind);
}

}  // namespace fusee
