// What sorted rows answer: where a value belongs, whether it occurs, and which one has a given rank.

#include <bit>
#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/scans.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using MaybeTensor = std::optional<Tensor>;

/// Up to this many candidates, comparing with each is quicker than sorting them.
constexpr int64_t most_compared = 256;
/// A symbolic row may grow by this many doublings before its search is compiled again.
constexpr int spare_steps = 8;

/// For each of `places`, that element of its row. One row may serve them all.
Tensor in_rows(const Tensor& rows, const Tensor& places) {
  Tensors indices;
  for (int dim = 0; dim + 1 < rows.rank(); ++dim) indices.push_back(positions(places.sizes(), dim));
  indices.push_back(places);
  return gather(rows, std::move(indices));
}

/// The values and their positions.
Tensors sorted_rows(const Tensor& rows) { return operators().at("aten::sort").call<Tensors>(rows); }

/// For each of the `sizes` searches, how many of its row's elements lie before what it looks for.
Tensor bisect(const Tensor& rows, const Shape& sizes, FunctionRef<Tensor(const Tensor&)> lies_before) {
  const Sym& length = rows.size(-1);
  Tensor low = full({DType::i64, sizes}, 0);
  if (is_equal(length, 0) || product(sizes) == 0) return low;
  const int steps = std::bit_width(static_cast<uint64_t>(length.hint())) + (length.is_constant() ? 0 : spare_steps);
  require<Unsupported>(steps < 62 && assume_at_most(length + 1, int64_t{1} << steps), "a row is too long to search");
  Tensor high = full(low.type, length);
  for (int step = 0; step < steps; ++step) {
    const Tensor middle = elementwise(Prim::shift_right, low + high, 1);
    const Tensor goes_on = lies_before(in_rows(rows, minimum(middle, length - 1))) & less(low, high);
    low = where(goes_on, middle + 1, low);
    high = where(goes_on, high, middle);
  }
  return low;
}

/// Both in the dtype that they are compared in.
Tensors comparable(const Operand& a, const Operand& b) {
  const DType dtype = promote(result_type({a, b}), DType::u8);
  return {promoted({a}, dtype)[0], promoted({b}, dtype)[0]};
}

Tensor search_sorted(const Tensor& sequence, const Operand& wanted, bool narrow, bool right,
                     const std::optional<std::string>& side, const MaybeTensor& sorter) {
  require<Unsupported>(!side || *side == "right" || (*side == "left" && !right), "the side is not left or right");
  const Tensors operands = comparable(sequence, wanted);
  Tensor rows = operands[0];
  const Tensor& values = operands[1];
  require<Unsupported>(rows.rank() == 1 || (rows.rank() > 1 && rows.rank() == values.rank()),
                       "the values do not have their boundaries' rank");
  for (int dim = 0; dim + 1 < rows.rank(); ++dim)
    require<Unsupported>(assume_equal(rows.size(dim), values.size(dim)), "the values do not have a row of boundaries");
  if (sorter && rows.numel() != 0)
    rows =
        in_rows(rows, call_primitive(Prim::check_index, {broadcast_to(*sorter, rows.sizes())}, {rows.size(-1), false}));
  // Negated, so that a NaN goes to the end.
  const Prim stops = right || side == "right" ? Prim::less : Prim::less_equal;
  return cast(bisect(rows, values.sizes(), [&](const Tensor& probe) { return ~elementwise(stops, values, probe); }),
              narrow ? DType::i32 : DType::i64);
}

Tensor bucketize(const Operand& values, const Tensor& boundaries, bool narrow, bool right) {
  require<Unsupported>(boundaries.rank() == 1, "buckets need a vector of boundaries");
  return search_sorted(boundaries, values, narrow, right, std::nullopt, std::nullopt);
}

Tensor occurs(const Tensor& values, const Tensor& row) {
  if (is_equal(row.size(0), 0) || values.numel() == 0) return full({DType::boolean, values.sizes()}, false);
  if (assume_at_most(row.size(0), most_compared))
    return squeeze(reduce(equal(unsqueeze(values, -1), row), {values.rank()}, "max"), {values.rank()});
  const Tensor sorted = sorted_rows(row)[0];
  const Tensor place = bisect(sorted, values.sizes(), [&](const Tensor& probe) { return less(probe, values); });
  return equal(in_rows(sorted, minimum(place, row.size(0) - 1)), values);
}

Tensor is_in(const Operand& elements, const Operand& candidates, Ignored, bool invert) {
  const Tensors operands = comparable(elements, candidates);
  const Tensor found = occurs(operands[0], reshape(operands[1], {operands[1].numel()}));
  return invert ? ~found : found;
}

/// The element of each row with the rank that `choose` gives, and that element's position. `choose` gets the rows, and
/// the positions of their first `count` elements in sorted order.
Tensors ranked(const Tensor& x, int dim, bool keep, FunctionRef<Operand(const Tensor&, const Tensor&)> choose,
               const std::optional<Sym>& count = {}) {
  dim = wrap_dim(dim, x.rank());
  const Tensor rows = transpose(at_least_1d(x), dim, -1);
  require<Unsupported>(assume_at_most(1, rows.size(-1)), "no element has a rank among none");
  const Shape one_each = with_size(rows.sizes(), rows.rank() - 1, 1);
  Tensors results{full({x.dtype(), one_each}, 0), full({DType::i64, one_each}, 0)};
  if (rows.numel() != 0) {
    const Tensor order = operators().at("aten::topk").call<Tensors>(rows, count.value_or(rows.size(-1)), -1, false)[1];
    const Tensor position = in_rows(order, full({DType::i64, one_each}, choose(widen(rows), order)));
    results = {in_rows(rows, position), position};
  }
  for (Tensor& result : results) {
    result = transpose(result, dim, -1);
    if (!keep || x.rank() == 0) result = squeeze(result, {dim});
  }
  return results;
}

Tensors kth_value(const Tensor& x, const Sym& k, int dim, bool keep) {
  const Sym length = at_least_1d(x).size(wrap_dim(dim, x.rank()));
  require<Unsupported>(assume_at_most(1, k) && assume_at_most(k, length), "k is out of range");
  return ranked(x, dim, keep, [&](const Tensor&, const Tensor&) -> Operand { return k - 1; }, k);
}

/// The lower of two middle elements. Unless it is skipped, the first NaN wins.
template <bool skips_nan>
Tensors median_along(const Tensor& x, int dim, bool keep) {
  return ranked(x, dim, keep, [](const Tensor& rows, const Tensor&) -> Operand {
    const Sym middle = (rows.size(-1) - 1) / 2;
    if (!is_float(rows.dtype())) return middle;
    const Tensor numbers = reduce(cast(~is_nan(rows), DType::i64), {rows.rank() - 1}, "sum");
    return skips_nan ? where(equal(numbers, 0), middle, (numbers - 1) / 2)
                     : where(equal(numbers, rows.size(-1)), middle, numbers);
  });
}

template <bool skips_nan>
Tensor median(const Tensor& x) {
  if (is_float(x.dtype()) && is_equal(x.numel(), 0)) return full({x.dtype(), {}}, NAN);
  return median_along<skips_nan>(reshape(x, {x.numel()}), 0, false)[0];
}

/// The end of the first longest run of equal elements.
Tensors mode(const Tensor& x, int dim, bool keep) {
  return ranked(x, dim, keep, [](const Tensor& rows, const Tensor& order) -> Operand {
    const int last = rows.rank() - 1;
    const Tensor values = in_rows(cast(rows, promote(rows.dtype(), DType::u8)), order);
    const Tensor places = positions(values.sizes(), last);
    const Tensor starts = where(equal(values, delayed(values, last, 1, 0)), 0, places);
    return reduce(places - call_primitive(Prim::scan, {starts}, {Shape{last}, std::string("max")}), {last}, "argmax");
  });
}

}  // namespace

void define_searching(Registry& ops) {
  for (const char* kind : {"Tensor", "Scalar"}) {
    ops.composite(fmt::format("aten::searchsorted.{0}(Tensor sorted_sequence, {0} self, *, bool out_int32=False, bool "
                              "right=False, str? side=None, Tensor? sorter=None) -> Tensor",
                              kind),
                  search_sorted);
    ops.composite(
        fmt::format("aten::bucketize.{0}({0} self, Tensor boundaries, *, bool out_int32=False, bool right=False) -> "
                    "Tensor",
                    kind),
        bucketize);
  }
  for (const char* start :
       {"Tensor_Tensor(Tensor elements, Tensor test_elements", "Tensor_Scalar(Tensor elements, Scalar test_element",
        "Scalar_Tensor(Scalar element, Tensor test_elements"})
    ops.composite(fmt::format("aten::isin.{}, *, bool assume_unique=False, bool invert=False) -> Tensor", start),
                  is_in);

  const std::string rest = ", bool keepdim=False) -> (Tensor values, Tensor indices)";
  ops.composite("aten::kthvalue(Tensor self, SymInt k, int dim=-1" + rest, kth_value);
  ops.composite("aten::mode(Tensor self, int dim=-1" + rest, mode);
  ops.composite("aten::median.dim(Tensor self, int dim" + rest, median_along<false>);
  ops.composite("aten::nanmedian.dim(Tensor self, int dim" + rest, median_along<true>);
  ops.composite("aten::median(Tensor self) -> Tensor", median<false>);
  ops.composite("aten::nanmedian(Tensor self) -> Tensor", median<true>);
}

}  // namespace fusee
