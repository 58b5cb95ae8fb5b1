// Composites that only move elements.

#include <algorithm>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"
#include "ops/unrolling.h"

namespace fusee {
namespace {

/// With `middle` in place of the dimensions from `first` to `last`.
Shape spliced(const Shape& sizes, int first, int last, const Shape& middle) {
  Shape result(sizes.begin(), sizes.begin() + first);
  result.insert(result.end(), middle.begin(), middle.end());
  result.insert(result.end(), sizes.begin() + last + 1, sizes.end());
  return result;
}

Tensor flatten(const Tensor& x, int first, int last) {
  first = wrap_dim(first, x.rank());
  last = wrap_dim(last, x.rank());
  require(first <= last, "flatten's first dimension comes after its last");
  if (x.rank() == 0) return reshape(x, {1});
  return reshape(x, spliced(x.sizes(), first, last, {product(std::span(x.sizes()).subspan(first, last - first + 1))}));
}

Tensor unflatten(const Tensor& x, int dim, Shape sizes) {
  dim = wrap_dim(dim, x.rank());
  if (const auto unknown = std::ranges::find(sizes, Sym(-1)); unknown != sizes.end()) {
    *unknown = 1;
    *unknown = x.size(dim) / product(sizes);
  }
  return reshape(x, spliced(x.sizes(), dim, dim, sizes));
}

Tensor move_dims(const Tensor& x, const Dims& sources, const Dims& targets) {
  require(sources.size() == targets.size(), "movedim needs a destination for each source");
  if (x.rank() == 0) return x;
  Dims order(x.rank(), -1);
  for (size_t i = 0; i < sources.size(); ++i) order[wrap_dim(targets[i], x.rank())] = wrap_dim(sources[i], x.rank());
  int next = 0;
  for (int& dim : order)
    for (; dim < 0; ++next)
      if (!contains(order, next)) dim = next;
  return permute(x, order);
}

int checked_parts(int count) {
  require<Unsupported>(count > 0, "a tensor cannot be cut into {} parts", count);
  return static_cast<int>(checked_unrolling(count));
}

Tensors chunk(const Tensor& x, int count, int dim) {
  const Sym& length = x.size(wrap_dim(dim, x.rank()));
  if (length == 0) return Tensors(checked_parts(count), x);
  return aten_all("split.Tensor", x, ceil_div(length, checked_parts(count)), dim);
}

Tensors split_at(const Tensor& x, const Shape& places, int dim) {
  Tensors parts;
  std::optional<Sym> start;
  for (const Sym& end : places) parts.push_back(aten("slice.Tensor", x, dim, std::exchange(start, end), end));
  parts.push_back(aten("slice.Tensor", x, dim, start));
  return parts;
}

Tensors split_evenly(const Tensor& x, int count, int dim) {
  const Sym& length = x.size(wrap_dim(dim, x.rank()));
  Shape sizes;
  for (int i = 0; i < checked_parts(count); ++i) sizes.push_back((length + (count - 1 - i)) / count);
  Tensors parts;
  Sym start = 0;
  for (const Sym& size : sizes)
    parts.push_back(slice(x, wrap_dim(dim, x.rank()), std::exchange(start, start + size), size));
  return parts;
}

template <int rank>
Tensor at_least(Tensor x) {
  while (x.rank() < rank) x = aten("unsqueeze", x, x.rank() == 2 ? 2 : 0);
  return x;
}

template <int rank>
Tensors each_at_least(Tensors all) {
  std::ranges::transform(all, all.begin(), at_least<rank>);
  return all;
}

Tensors broadcast_all(Tensors all) {
  Shape sizes;
  for (const Tensor& x : all) sizes = broadcast_shapes(sizes, x.sizes());
  for (Tensor& x : all) x = aten("expand", x, sizes);
  return all;
}

Tensors meshgrid(Tensors axes, const std::string& indexing) {
  Shape sizes;
  const auto place = [&](size_t i) { return indexing == "xy" && axes.size() > 1 && i < 2 ? 1 - i : i; };
  for (size_t i = 0; i < axes.size(); ++i) sizes.push_back(axes[place(i)].numel());
  for (size_t i = 0; i < axes.size(); ++i)
    axes[i] = aten("expand",
                   aten("view", axes[i], with_size(Shape(axes.size(), 1), static_cast<int>(place(i)), axes[i].numel())),
                   sizes);
  return axes;
}

Tensor repeat_each(Tensor x, const Sym& count, std::optional<int> given) {
  if (!given) x = reshape(x, {x.numel()});
  const int dim = wrap_dim(given.value_or(0), x.rank());
  const Tensor lifted = unsqueeze(x, dim + 1);
  return reshape(broadcast_to(lifted, with_size(lifted.sizes(), dim + 1, count)),
                 with_size(x.sizes(), dim, x.size(dim) * count));
}

Tensor repeat_each_by(Tensor x, const Tensor& counts, std::optional<int> dim, Any total) {
  if (!dim) x = reshape(x, {x.numel()});
  const Tensor each = broadcast_to(counts, {x.size(wrap_dim(dim.value_or(0), x.rank()))});
  return aten("index_select", x, dim.value_or(0), aten("repeat_interleave.Tensor", each, total));
}

Tensor pad_in_mode(Tensor x, const Shape& amounts, const std::string& mode, std::optional<double> value) {
  if (mode == "constant") return aten("constant_pad_nd", x, amounts, value ? Value(*value) : Value(0));
  if (mode != "circular")
    return aten(fmt::format("{}_pad{}d", mode == "reflect" ? "reflection" : "replication", amounts.size() / 2), x,
                amounts);
  for (int pair = 0; pair < std::ssize(amounts) / 2; ++pair) {
    const int dim = wrap_dim(-1 - pair, x.rank());
    const Sym before = max(amounts[2 * pair], 0);
    const Sym after = max(amounts[2 * pair + 1], 0);
    // What a negative amount cuts off does not come round.
    x = pad(x, dim, amounts[2 * pair] - before, amounts[2 * pair + 1] - after, 0);
    require<Unsupported>(assume_at_most(max(before, after), x.size(dim)), "the padding wraps around more than once");
    x = aten("cat", Tensors{slice(x, dim, x.size(dim) - before, before), x, slice(x, dim, 0, after)}, dim);
  }
  return x;
}

Tensor take_along(const Tensor& x, const Tensor& indices, std::optional<int> given) {
  if (!given) return aten("gather", reshape(x, {x.numel()}), 0, reshape(indices, {indices.numel()}));
  const int dim = wrap_dim(*given, x.rank());
  const Shape others = broadcast_shapes(with_size(x.sizes(), dim, 1), with_size(indices.sizes(), dim, 1));
  return aten(
      "gather", broadcast_to(x, with_size(others, dim, x.size(dim))), dim,
      broadcast_to(where(less(indices, 0), indices + x.size(dim), indices), with_size(others, dim, indices.size(dim))));
}

/// Moves the first element of each of `dims` to the middle, or back.
template <bool inverts>
Tensor shift_spectrum(const Tensor& x, const std::optional<Dims>& given) {
  const Dims dims = given.value_or(all_dims(x.rank()));
  Shape shifts;
  for (const int dim : dims) shifts.push_back((x.size(wrap_dim(dim, x.rank())) + (inverts ? 1 : 0)) / 2);
  return aten("roll", x, shifts, dims);
}

Tensor sum_to_size(const Tensor& x, const Shape& sizes) {
  const int extra = x.rank() - static_cast<int>(sizes.size());
  Dims dims;
  for (int dim = 0; dim < x.rank(); ++dim)
    if (dim < extra || (is_equal(sizes[dim - extra], 1) && x.size(dim) != 1)) dims.push_back(dim);
  return dims.empty() ? x : aten("view", aten("sum.dim_IntList", x, dims, true), sizes);
}

Tensor pad_sequence(Tensors sequences, bool is_batch_first, double filler, const std::string& side) {
  require(!sequences.empty() && sequences[0].rank() > 0, "pad_sequence needs sequences");
  Sym longest = sequences[0].size(0);
  for (const Tensor& sequence : sequences) longest = max(longest, sequence.size(0));
  for (Tensor& sequence : sequences) {
    Shape widths(2 * static_cast<size_t>(sequence.rank()), 0);
    widths.at(widths.size() - (side == "left" ? 2 : 1)) = longest - sequence.size(0);
    sequence = aten("constant_pad_nd", cast(sequence, sequences[0].dtype()), widths, filler);
  }
  return aten("stack", sequences, is_batch_first ? 0 : 1);
}

Tensor cartesian_product(const Tensors& vectors) {
  if (vectors.size() == 1) return vectors[0];
  Tensors columns = meshgrid(vectors, "ij");
  for (Tensor& column : columns) column = reshape(column, {column.numel(), 1});
  return aten("cat", columns, 1);
}

/// Each round extends every tuple of positions by all the positions that may follow its last one.
Tensor combinations(const Tensor& x, int length, bool repeats) {
  if (length == 0) return full({x.dtype(), {0}}, 0);
  const int gap = repeats ? 0 : 1;
  Sym count = x.numel();
  Tensor tuples = unsqueeze(iota(count), 1);
  for (int round = 1; round < checked_unrolling(length); ++round) {
    count = count * (repeats ? x.numel() + round : max(x.numel() - round, 0)) / (round + 1);
    const Tensor may_follow = less_equal(slice(tuples, 1, round - 1, 1) + gap, iota(x.numel()));
    const Tensor pairs = aten("nonzero_static", may_follow, count);
    tuples = concat({take(tuples, 0, squeeze(slice(pairs, 1, 0, 1), {1})), slice(pairs, 1, 1, 1)}, 1);
  }
  return take(x, 0, tuples);
}

/// For an operator whose results view several of its arguments, or may be one itself, which no schema can say.
template <class Function>
void define_viewing(Registry& ops, std::string_view schema, Function function) {
  ops.implement_typed(ops.define(schema), Key::functionalize, function);
}

template <int rank>
void define_at_least(Registry& ops) {
  define_viewing(ops, fmt::format("aten::atleast_{}d(Tensor self) -> Tensor", rank), at_least<rank>);
  define_viewing(ops, fmt::format("aten::atleast_{}d.Sequence(Tensor[] tensors) -> Tensor[]", rank),
                 each_at_least<rank>);
}

void define_views(Registry& ops) {
  ops.composite("aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)",
                [](Any x, Any sizes) { return aten("view", x, sizes); });
  for (const char* name : {"reshape_as", "view_as"})
    ops.composite(fmt::format("aten::{}(Tensor(a) self, Tensor other) -> Tensor(a)", name),
                  [](const Tensor& x, const Tensor& like) { return reshape(x, like.sizes()); });
  ops.composite("aten::expand_as(Tensor(a) self, Tensor other) -> Tensor(a)",
                [](const Tensor& x, const Tensor& like) { return broadcast_to(x, like.sizes()); });
  ops.composite("aten::flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)", flatten);
  ops.composite("aten::ravel(Tensor(a) self) -> Tensor(a)", [](const Tensor& x) { return flatten(x, 0, -1); });
  ops.composite("aten::unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)", unflatten);
  ops.composite("aten::narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)",
                [](Any x, Any dim, Any start, Any length) { return aten("narrow_copy", x, dim, start, length); });
  ops.composite("aten::narrow.Tensor(Tensor(a) self, int dim, Tensor start, SymInt length) -> Tensor(a)",
                [](Any x, Any dim, const Tensor& start, Any length) {
                  return aten("narrow_copy", x, dim, read_number(start, {.guess = 0}), length);
                });
  ops.composite(
      "aten::tensor_split.tensor_indices_or_sections(Tensor(a -> *) self, Tensor tensor_indices_or_sections, int "
      "dim=0) -> Tensor(a)[]",
      [](const Tensor& x, const Tensor& indices, int dim) {
        require<Unsupported>(indices.rank() == 1, "the number of parts depends on data");
        Shape places(checked_unrolling(specialize(indices.size(0))));
        for (int64_t i = 0; i < std::ssize(places); ++i) places[i] = read_number(slice(indices, 0, i, 1), {.guess = 1});
        return split_at(x, places, dim);
      });
  ops.composite("aten::chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]", chunk);
  ops.composite("aten::tensor_split.sections(Tensor(a -> *) self, SymInt sections, int dim=0) -> Tensor(a)[]",
                split_evenly);
  ops.composite("aten::tensor_split.indices(Tensor(a -> *) self, SymInt[] indices, int dim=0) -> Tensor(a)[]",
                split_at);
  for (const auto& [name, dim] : {std::pair("vsplit", 0), std::pair("hsplit", 1), std::pair("dsplit", 2)}) {
    ops.composite(fmt::format("aten::{}.int(Tensor(a -> *) self, int sections) -> Tensor(a)[]", name),
                  [dim](const Tensor& x, int count) { return split_evenly(x, count, std::min(dim, x.rank() - 1)); });
    ops.composite(
        fmt::format("aten::{}.array(Tensor(a -> *) self, int[] indices) -> Tensor(a)[]", name),
        [dim](const Tensor& x, const Shape& places) { return split_at(x, places, std::min(dim, x.rank() - 1)); });
  }
  define_viewing(ops, "aten::sum_to_size(Tensor self, SymInt[] size) -> Tensor", sum_to_size);
  ops.composite("aten::movedim.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)", move_dims);
  ops.composite("aten::movedim.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
                [](const Tensor& x, int source, int target) { return move_dims(x, {source}, {target}); });
  ops.composite("aten::mT(Tensor(a) self) -> Tensor(a)", [](const Tensor& x) { return transpose(x, -2, -1); });
  ops.composite("aten::numpy_T(Tensor(a) self) -> Tensor(a)", [](const Tensor& x) {
    Dims order = all_dims(x.rank());
    std::ranges::reverse(order);
    return permute(x, order);
  });
  ops.composite("aten::linalg_diagonal(Tensor(a) A, *, int offset=0, int dim1=-2, int dim2=-1) -> Tensor(a)",
                [](Any x, Any offset, Any rows, Any columns) { return aten("diagonal", x, offset, rows, columns); });
  define_at_least<1>(ops);
  define_at_least<2>(ops);
  define_at_least<3>(ops);
  define_viewing(ops, "aten::broadcast_tensors(Tensor[] tensors) -> Tensor[]", broadcast_all);
  define_viewing(ops, "aten::meshgrid(Tensor[] tensors) -> Tensor[]",
                 [](Tensors axes) { return meshgrid(std::move(axes), "ij"); });
  define_viewing(ops, "aten::meshgrid.indexing(Tensor[] tensors, *, str indexing) -> Tensor[]", meshgrid);
  for (const char* name : {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
    define_viewing(ops, fmt::format("aten::{}(Tensor input, float p, bool train) -> Tensor", name),
                   [](const Tensor& x, double share, bool trains) {
                     if (trains && share == 1) return aten("mul.Tensor", x, 0);
                     require<Unsupported>(!trains || share == 0 || x.numel() == 0,
                                          "it draws random numbers; export after model.eval()");
                     return x;
                   });
}

}  // namespace

void define_shape_composites(Registry& ops) {
  define_views(ops);
  ops.composite("aten::hstack(Tensor[] tensors) -> Tensor", [](Tensors parts) {
    parts = each_at_least<1>(std::move(parts));
    return aten("cat", parts, parts.at(0).rank() == 1 ? 0 : 1);
  });
  ops.composite("aten::vstack(Tensor[] tensors) -> Tensor",
                [](Tensors parts) { return aten("cat", each_at_least<2>(std::move(parts)), 0); });
  ops.composite("aten::dstack(Tensor[] tensors) -> Tensor",
                [](Tensors parts) { return aten("cat", each_at_least<3>(std::move(parts)), 2); });
  ops.composite("aten::column_stack(Tensor[] tensors) -> Tensor", [](Tensors parts) {
    for (Tensor& part : parts) part = part.rank() < 2 ? reshape(part, {part.numel(), 1}) : part;
    return aten("cat", parts, 1);
  });
  ops.composite("aten::tile(Tensor self, SymInt[] dims) -> Tensor", [](const Tensor& x, Shape counts) {
    while (std::ssize(counts) < x.rank()) counts.insert(counts.begin(), 1);
    return aten("repeat", x, counts);
  });
  ops.composite(
      "aten::repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? output_size=None) -> "
      "Tensor",
      repeat_each);
  ops.composite(
      "aten::repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? output_size=None) -> "
      "Tensor",
      repeat_each_by);
  ops.composite(R"(aten::pad(Tensor self, SymInt[] pad, str mode="constant", float? value=None) -> Tensor)",
                pad_in_mode);
  ops.composite(
      R"(aten::pad_sequence(Tensor[] sequences, bool batch_first=False, float padding_value=0., str padding_side="right"))"
      " -> Tensor",
      pad_sequence);
  ops.composite("aten::take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor", take_along);
  ops.composite("aten::fliplr(Tensor self) -> Tensor", [](const Tensor& x) { return aten("flip", x, Dims{1}); });
  ops.composite("aten::flipud(Tensor self) -> Tensor", [](const Tensor& x) { return aten("flip", x, Dims{0}); });
  ops.composite("aten::diag(Tensor self, int diagonal=0) -> Tensor",
                [](const Tensor& x, int offset) { return aten(x.rank() == 1 ? "diag_embed" : "diagonal", x, offset); });
  ops.composite("aten::argwhere(Tensor self) -> Tensor", [](Any x) { return aten("nonzero", x); });
  for (const char* start : {"nonzero_numpy(Tensor self", "where(Tensor condition"})
    ops.composite(fmt::format("aten::{}) -> Tensor[]", start),
                  [](const Tensor& x) { return aten_all("unbind.int", aten("nonzero", at_least_1d(x)), 1); });
  ops.composite("aten::diagflat(Tensor self, int offset=0) -> Tensor",
                [](const Tensor& x, Any offset) { return aten("diag_embed", reshape(x, {x.numel()}), offset); });
  ops.composite("aten::fft_fftshift(Tensor self, int[1]? dim=None) -> Tensor", shift_spectrum<false>);
  ops.composite("aten::fft_ifftshift(Tensor self, int[1]? dim=None) -> Tensor", shift_spectrum<true>);
  ops.composite("aten::cartesian_prod(Tensor[] tensors) -> Tensor", cartesian_product);
  ops.composite("aten::combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor", combinations);
  ops.composite("aten::_shape_as_tensor(Tensor self) -> Tensor", [](const Tensor& x) {
    Tensors sizes{full({DType::i64, {0}}, 0)};
    for (const Sym& size : x.sizes()) sizes.push_back(full({DType::i64, {1}}, size));
    return aten("cat", sizes, 0);
  });
}

}  // namespace fusee
