// Scatters that reduce, and the other operators that are built on those of `indexing.cpp`.

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "graph/index_values.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

using Subscripts = std::vector<std::optional<Tensor>>;

Tensor flat(const Tensor& x) { return reshape(x, {x.numel()}); }

Tensor checked(const Tensor& index, const Sym& size) {
  return call_primitive(Prim::check_index, {cast(index, DType::i64)}, {size, false});
}

Tensor written(const Tensor& x, int dim, const Tensor& index, const Tensor& values) {
  return operators().at("aten::scatter.src").call(x, dim, index, values);
}

Tensor combined(const Tensor& x, int dim, const Tensor& index, const Tensor& values, const std::string& kind) {
  if (kind == "sum") return operators().at("aten::scatter_add").call(x, dim, index, values);
  if (x.dtype() == DType::boolean)
    return cast(combined(cast(x, DType::u8), dim, index, cast(values, DType::u8), kind), DType::boolean);
  for (int d = 0; d < x.rank(); ++d)
    require<Unsupported>(d == dim ? assume_at_most(1, x.size(d)) : assume_at_most(index.size(d), x.size(d)),
                         "an index does not fit its tensor");
  return scatter(x, values, indices_along(dim, checked(index, x.size(dim))), kind);
}

/// How many values go to each place in a tensor of `sizes`. Where the index is broadcast, so is this.
Tensor arrivals(Shape sizes, int dim, Tensor index) {
  for (int d = 0; d < index.rank(); ++d) {
    if (d == dim || index.node == nullptr || index.size(d) != sizes[d] || !is_constant_along(index.node, d)) continue;
    if (!assume_at_most(1, sizes[d])) continue;
    index = slice(index, d, 0, 1);
    sizes[d] = 1;
  }
  return combined(full({DType::i64, sizes}, 0), dim, index, full({DType::i64, index.sizes()}, 1), "sum");
}

/// The operands have one rank, of at least 1, and `values` has the shape of `index`.
Tensor reduce_into(const Tensor& x, int dim, const Tensor& index, const Tensor& values, const std::string& name,
                   bool includes_self) {
  const bool is_extreme = name == "amax" || name == "amin";
  require<Unsupported>(is_extreme || name == "sum" || name == "prod" || (name == "mean" && x.dtype() != DType::boolean),
                       "there is no reduction '{}' of {}", name, name_of(x.dtype()));
  require<Unsupported>(index.rank() == x.rank(), "an index must have its tensor's rank");
  const std::string kind = is_extreme ? name.substr(1) : name == "mean" ? "sum" : name;
  if (includes_self && name != "mean") return combined(x, dim, index, values, kind);
  const Tensor counts = arrivals(x.sizes(), dim, index);
  const Tensor start = includes_self ? x : where(equal(counts, 0), x, identity_of(kind, x.dtype()));
  const Tensor totals = combined(start, dim, index, values, kind);
  if (name != "mean") return totals;
  const Tensor divisor = cast(includes_self ? counts + 1 : maximum(counts, 1), totals.dtype());
  return is_float(totals.dtype()) ? totals / divisor : operators().at("aten::floor_divide").call(totals, divisor);
}

Tensor scatter_reduce(const Tensor& x, int dim, const Tensor& places, const Operand& source, const std::string& kind,
                      bool includes_self) {
  if (places.numel() == 0) return x;
  const Tensor index = at_least_1d(places);
  Tensor values = source.tensor() != nullptr ? at_least_1d(*source.tensor())
                                             : full({x.dtype(), index.sizes()}, fitting(source, x.dtype()));
  require<Unsupported>(values.rank() == index.rank(), "an index must have its source's rank");
  for (int d = 0; d < index.rank(); ++d) {
    require<Unsupported>(assume_at_most(index.size(d), values.size(d)), "an index is larger than its source");
    values = slice(values, d, 0, index.size(d));
  }
  const Tensor result =
      reduce_into(widen(at_least_1d(x)), wrap_dim(dim, x.rank()), index, widen(values), kind, includes_self);
  return cast(reshape(result, x.sizes()), x.dtype());
}

Tensor scatter_with(const Tensor& x, int dim, const Tensor& index, const Operand& source,
                    const std::string& operation) {
  require<Unsupported>(operation == "add" || operation == "multiply", "scatter cannot '{}'", operation);
  return scatter_reduce(x, dim, index, source, operation == "add" ? "sum" : "prod", true);
}

Tensor index_reduce(const Tensor& x, int dim, const Tensor& index, const Tensor& source, const std::string& kind,
                    bool includes_self) {
  const Tensor values = at_least_1d(source);
  const Tensor places = broadcast_to(placed_at(flat(index), wrap_dim(dim, x.rank()), values.rank()), values.sizes());
  return scatter_reduce(x, dim, places, values, kind, includes_self);
}

Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source) {
  const Shape sizes = broadcast_shapes(x.sizes(), mask.sizes());
  if (product(sizes) == 0) return full({x.dtype(), sizes}, 0);
  const Tensor chosen = flat(broadcast_to(mask, sizes));
  // The source may be empty, so places outside the mask read an element that is put before it.
  const Tensor values = concat({full({source.dtype(), {1}}, 0), flat(source)}, 0);
  const Tensor places = where(chosen, operators().at("aten::cumsum").call(chosen, 0), 0);
  return where(mask, reshape(take(values, 0, checked(places, values.numel())), sizes), x);
}

Tensor take_flat(const Tensor& x, const Tensor& index) {
  if (index.numel() == 0) return full({x.dtype(), index.sizes()}, 0);
  return reshape(operators().at("aten::index.Tensor").call(flat(x), Tensors{flat(index)}), index.sizes());
}

Tensor put_flat(const Tensor& x, const Tensor& index, const Tensor& source, bool accumulate) {
  if (index.numel() == 0) return x;
  const Operator& put = operators().at("aten::index_put");
  return reshape(put.call(flat(x), Tensors{flat(index)}, flat(source), accumulate), x.sizes());
}

/// For operators whose indices may lie anywhere if a mask rules them out.
Subscripts clamped(const Tensor& x, Subscripts subscripts) {
  for (int dim = 0; dim < std::ssize(subscripts); ++dim)
    if (auto& index = subscripts[dim]) index = minimum(maximum(*index, -x.size(dim)), x.size(dim) - 1);
  return subscripts;
}

Tensor masked_index(const Tensor& x, const Tensor& mask, const Subscripts& subscripts, const Operand& fill) {
  const Tensor values = operators().at("aten::index.Tensor").call(x, clamped(x, subscripts));
  return where(mask, values, fitting(fill, x.dtype()));
}

Tensor masked_accumulate(const Tensor& x, const Tensor& mask, const Subscripts& subscripts, const Tensor& values) {
  if (x.numel() == 0) return x;
  return operators().at("aten::index_put").call(x, clamped(x, subscripts), where(mask, values, 0), true);
}

Tensor one_hot(const Tensor& x, Sym classes) {
  if (classes == -1 && x.dtype() == DType::i64)
    classes =
        read_number(reduce(flat(x), {0}, "max") + 1, {.lowest = 1, .problem = "class values must not be negative"});
  require<Unsupported>(x.dtype() == DType::i64 && assume_at_most(1, classes), "one_hot needs the number of classes");
  return cast(equal(unsqueeze(checked(x, classes), -1), iota(classes)), DType::i64);
}

/// Puts each pooled value back at its position in its plane.
Tensor unpool(const Tensor& x, const Tensor& index, const Shape& plane) {
  Shape sizes(x.sizes().begin(), x.sizes().end() - std::ssize(plane));
  const Shape rows{product(sizes), product(std::span(x.sizes()).last(plane.size()))};
  sizes.insert(sizes.end(), plane.begin(), plane.end());
  const Tensor zeros = full({x.dtype(), {rows[0], product(plane)}}, 0);
  return reshape(written(zeros, 1, reshape(index, rows), reshape(x, rows)), sizes);
}

/// The other three results serve only gradients, and are left out.
Tensors embedding_bag(const Tensor& table, const Tensor& ids, const Tensor& offsets, Ignored, int mode, Ignored,
                      const std::optional<Tensor>& weights, bool includes_last_offset, const Sym& padding_id) {
  require<Unsupported>(ids.rank() == 1 && mode >= 0 && mode <= 2, "embedding_bag needs a vector and a known mode");
  const Sym bags = offsets.size(0) - (includes_last_offset ? 1 : 0);
  const Sym& count = ids.size(0);
  if (is_equal(count, 0) || bags == 0) return {full({table.dtype(), {bags, table.size(1)}}, 0)};
  const Tensor starts = checked(offsets, count + 1);
  const Tensor bounds = includes_last_offset ? starts : pad(starts, 0, 0, 1, count);
  const Tensor is_padding = unsqueeze(equal(ids, padding_id), 1);
  const bool has_padding = !proves_at_most(padding_id, -1);
  const auto per_bag = [&](const Tensor& terms, const std::string& kind) {
    const Tensor kept = has_padding ? where(is_padding, identity_of(kind, terms.dtype()), terms) : terms;
    return call_primitive(Prim::segment_reduce, {kept, bounds}, {kind});
  };
  const auto rows_of = [&](const Tensor& some) { return widen(operators().at("aten::embedding").call(table, some)); };
  const Tensor rows = weights ? rows_of(ids) * unsqueeze(widen(*weights), 1) : rows_of(ids);
  enum Mode : uint8_t { sum, mean, max };
  if (mode == sum) return {cast(per_bag(rows, "sum"), table.dtype())};
  if (mode == mean) {
    const Tensor sizes = per_bag(full({DType::i64, {count, 1}}, 1), "sum");
    return {cast(per_bag(rows, "sum") / cast(maximum(sizes, 1), rows.dtype()), table.dtype())};
  }
  // Eager starts from a bag's first row, and passes over the NaNs of the others.
  const Tensor first = per_bag(unsqueeze(iota(count), 1), "min");
  const Tensor first_rows = rows_of(take(ids, 0, minimum(squeeze(first, {1}), count - 1)));
  const Tensor highest = maximum(first_rows, per_bag(where(is_nan(rows), -infinity, rows), "max"));
  return {cast(where(less(first, count), highest, 0), table.dtype())};
}

/// Where each segment starts, and then where the last one ends.
Tensor bounds_from_lengths(const Tensor& lengths, const Sym& total, bool may_fall_short) {
  const int last = lengths.rank() - 1;
  const Tensor ends = pad(operators().at("aten::cumsum").call(checked(lengths, total + 1), last), last, 1, 0, 0);
  // The check gives 0, unless the call raises.
  return may_fall_short ? ends : ends + checked(slice(ends, last, lengths.size(last), 1) - total, 1);
}

Tensor reduce_segments(const Tensor& x, const std::string& name, const std::optional<Tensor>& lengths,
                       const std::optional<Tensor>& indices, const std::optional<Tensor>& offsets, int axis,
                       bool is_unchecked, const std::optional<Operand>& initial) {
  axis = wrap_dim(axis, x.rank());
  require<Unsupported>(!indices && (offsets || lengths) && (offsets ? offsets : lengths)->rank() == axis + 1,
                       "it needs lengths or offsets, whose last dimension is the axis");
  const Sym& length = x.size(axis);
  const Tensor bounds = checked(offsets ? *offsets : bounds_from_lengths(*lengths, length, is_unchecked), length + 1);
  const Sym outer = product(std::span(x.sizes()).first(axis));
  const Sym inner = product(std::span(x.sizes()).subspan(axis + 1));
  const Sym count = bounds.size(axis) - 1;
  const std::string kind = name == "mean" ? "sum" : name == "amax" || name == "amin" ? name.substr(1) : name;
  Tensor result = full({compute_type(x.dtype()), {outer, count, inner}}, identity_of(kind, x.dtype()));
  const Tensor starts = reshape(bounds, {outer, count + 1, 1});
  if (!is_equal(x.numel(), 0)) {
    // All rows' segments are reduced in one go, with one more between each row's last and the next row's first.
    const Tensor all = reshape(starts + placed_at(iota(outer), 0, 3) * length, {outer * (count + 1)});
    const Tensor totals = call_primitive(
        Prim::segment_reduce, {reshape(widen(x), {outer * length, inner}), pad(all, 0, 0, 1, outer * length)}, {kind});
    result = slice(reshape(totals, {outer, count + 1, inner}), 1, 0, count);
  }
  const Prim combine = kind == "sum"    ? Prim::add
                       : kind == "prod" ? Prim::mul
                       : kind == "max"  ? Prim::maximum
                                        : Prim::minimum;
  if (initial) result = elementwise(combine, result, *initial);
  if (name == "mean") {
    const Tensor sizes = slice(starts, 1, 1, count) - slice(starts, 1, 0, count);
    result = result / cast(initial ? maximum(sizes, 1) : sizes, result.dtype());
  }
  return cast(reshape(result, with_size(x.sizes(), axis, count)), x.dtype());
}

Tensor renormalize_rows(const Tensor& table, const Tensor& ids, double largest_norm, double order) {
  if (ids.numel() == 0) return table;
  const Tensor rows = operators().at("aten::index.Tensor").call(table, Tensors{flat(ids)});
  const Tensor norms = widen(operators().at("aten::linalg_vector_norm").call(rows, order, Shape{1}, true));
  const Tensor shrunk = widen(rows) * where(less(largest_norm, norms), largest_norm / (norms + 1e-7), 1);
  return operators().at("aten::index_put").call(table, Tensors{flat(ids)}, cast(shrunk, table.dtype()));
}

}  // namespace

void define_scattering(Registry& ops) {
  ops.composite(
      "aten::scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True) "
      "-> Tensor",
      scatter_reduce);
  ops.composite("aten::scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor",
                scatter_with);
  ops.composite("aten::scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce) -> Tensor",
                scatter_with);
  ops.composite(
      "aten::index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True) -> "
      "Tensor",
      index_reduce);
  ops.composite("aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor", masked_scatter);
  ops.composite("aten::take(Tensor self, Tensor index) -> Tensor", take_flat);
  ops.composite("aten::put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor", put_flat);
  ops.composite("aten::_unsafe_masked_index(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill) -> Tensor",
                masked_index);
  ops.composite(
      "aten::_unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, Tensor?[] indices, Tensor values) -> Tensor",
      masked_accumulate);
  ops.composite(
      "aten::_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False) -> Tensor",
      [](const Tensor& x, const Subscripts& subscripts, const Tensor& values, bool accumulate) {
        return operators().at("aten::index_put").call(x, subscripts, values, accumulate);
      });
  ops.composite("aten::one_hot(Tensor self, int num_classes=-1) -> Tensor", one_hot);
  ops.composite("aten::max_unpool2d(Tensor self, Tensor indices, SymInt[2] output_size) -> Tensor", unpool);
  ops.composite(
      "aten::max_unpool3d(Tensor self, Tensor indices, SymInt[3] output_size, int[3] stride, int[3] padding) -> Tensor",
      unpool);
  for (const char* name : {"_embedding_bag", "_embedding_bag_forward_only"})
    ops.composite(fmt::format("aten::{}(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, "
                              "int mode=0, bool sparse=False, Tensor? per_sample_weights=None, bool "
                              "include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)",
                              name),
                  embedding_bag);
  ops.composite(
      "aten::segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, Tensor? "
      "offsets=None, int axis=0, bool unsafe=False, Scalar? initial=None) -> Tensor",
      reduce_segments);
  ops.composite(
      "aten::embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type) -> Tensor(a!)",
      renormalize_rows);
}

}  // namespace fusee
