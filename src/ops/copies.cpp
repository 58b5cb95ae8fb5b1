// Operators that give their operands' elements, moved or converted, in new storage.

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/operators.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor cat(Tensors parts, int dim) {
  const DType dtype = result_type({parts.begin(), parts.end()});
  // A tensor of shape [0] may be joined to one of any shape.
  std::erase_if(parts, [](const Tensor& part) { return part.sizes() == Shape{0}; });
  if (parts.empty()) return full({dtype, {0}}, 0);
  dim = wrap_dim(dim, parts[0].rank());
  for (Tensor& part : parts) part = full({dtype, with_size(parts[0].sizes(), dim, part.size(dim))}, part);
  return concat(std::move(parts), dim);
}

Tensor stack(Tensors parts, int dim) {
  for (Tensor& part : parts) part = unsqueeze(part, dim);
  return cat(std::move(parts), dim);
}

/// Pads each part to a multiple of `count` along `dim`, cuts it into that many chunks, and joins the parts chunk by
/// chunk.
Tensor cat_chunks(Tensors parts, int dim, const Sym& count) {
  require(!parts.empty() && assume_at_most(1, count), "_chunk_cat needs tensors, and a positive number of chunks");
  dim = wrap_dim(dim, parts[0].rank());
  for (Tensor& part : parts) {
    const Sym rows = ceil_div(part.size(dim), count);
    Shape sizes(part.sizes().begin(), part.sizes().begin() + dim);
    sizes.insert(sizes.end(), {count, rows * product(std::span(part.sizes()).subspan(dim + 1))});
    part = reshape(pad(part, dim, 0, rows * count - part.size(dim), 0), sizes);
  }
  return cat(std::move(parts), dim + 1);
}

/// `amounts` holds a pair for each of the last dimensions, from the last one backwards.
Tensor pad_each(Tensor x, const Shape& amounts,
                FunctionRef<Tensor(const Tensor&, int, const Sym&, const Sym&)> pad_one) {
  require(amounts.size() % 2 == 0 && amounts.size() / 2 <= x.sizes().size(),
          "padding needs a pair of amounts per dimension");
  for (size_t pair = 0; pair < amounts.size() / 2; ++pair)
    x = pad_one(x, x.rank() - 1 - static_cast<int>(pair), amounts[2 * pair], amounts[2 * pair + 1]);
  return x;
}

Tensor pad_with_constant(const Tensor& x, const Shape& amounts, const Operand& value) {
  return pad_each(x, amounts, [&](const Tensor& v, int dim, const Sym& before, const Sym& after) {
    return pad(v, dim, before, after, fitting(value, x.dtype()));
  });
}

template <bool reflects>
Tensor pad_with_edges(const Tensor& x, const Shape& amounts) {
  return pad_each(x, amounts, [](const Tensor& v, int dim, const Sym& before, const Sym& after) {
    const Sym last = v.size(dim) - 1;
    require(assume_at_most(reflects ? max(max(before, after), 0) : 0, last),
            "the padding is too wide for its dimension");
    // Slices are loaded in vectors, where positions would be gathered.
    if (reflects && before.is_constant() && after.is_constant() && std::min(before.constant(), after.constant()) >= 0) {
      Tensors parts{v};
      if (before != 0) parts.insert(parts.begin(), slice(v, dim, before, before, -1));
      if (after != 0) parts.push_back(slice(v, dim, last - 1, after, -1));
      return concat(std::move(parts), dim);
    }
    const Tensor position = iota(v.size(dim) + before + after) - before;
    return take(v, dim, reflects ? last - abs(last - abs(position)) : minimum(maximum(position, 0), last));
  });
}

Tensor flip(Tensor x, const Dims& dims) {
  if (x.rank() == 0 || x.numel() == 0) return x;
  for (int dim : dims) x = slice(x, wrap_dim(dim, x.rank()), x.size(dim) - 1, x.size(dim), -1);
  return x;
}

Tensor roll(Tensor x, const Shape& shifts, const Dims& dims) {
  if (x.numel() == 0 || x.rank() == 0) return x;
  if (dims.empty()) return reshape(roll(reshape(x, {x.numel()}), shifts, {0}), x.sizes());
  require(shifts.size() == dims.size(), "roll needs a shift per dimension");
  for (size_t i = 0; i < dims.size(); ++i) {
    const int dim = wrap_dim(dims[i], x.rank());
    const Sym moved = shifts[i] % x.size(dim);
    const Sym rest = x.size(dim) - moved;
    x = concat({slice(x, dim, rest, moved), slice(x, dim, 0, rest)}, dim);
  }
  return x;
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  const int rank = static_cast<int>(repeats.size());
  require(rank >= x.rank(), "repeat needs a count per dimension");
  Shape paired;
  Shape expanded;
  Shape merged;
  for (int dim = 0; dim < rank; ++dim) {
    const Sym size = dim < rank - x.rank() ? 1 : x.size(dim - rank);
    paired.insert(paired.end(), {1, size});
    expanded.insert(expanded.end(), {repeats[dim], size});
    merged.push_back(repeats[dim] * size);
  }
  return reshape(broadcast_to(reshape(x, paired), expanded), merged);
}

Tensor replace_range(const Tensor& x, const Tensor& part, int dim, const std::optional<Sym>& start,
                     const std::optional<Sym>& end, const Sym& step) {
  dim = wrap_dim(dim, x.rank());
  const Range range = range_of(x.size(dim), start, end, step);
  return slice_scatter(x, full({x.dtype(), with_size(x.sizes(), dim, range.size)}, part), dim, range.start, step);
}

Tensor replace_position(const Tensor& x, const Tensor& part, int dim, const Sym& index) {
  dim = wrap_dim(dim, x.rank());
  return slice_scatter(x, full({x.dtype(), with_size(x.sizes(), dim, 1)}, unsqueeze(part, dim)), dim,
                       position_of(x.size(dim), index));
}

}  // namespace

void define_copies(Registry& ops) {
  ops.composite("aten::clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor",
                [](const Tensor& x) { return x; });
  ops.composite("aten::lift_fresh_copy(Tensor self) -> Tensor", [](const Tensor& x) { return x; });
  ops.composite(
      "aten::_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? "
      "pin_memory=None, "
      "bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor",
      [](const Tensor& x, std::optional<DType> dtype) { return cast(x, dtype.value_or(x.dtype())); });
  ops.composite("aten::cat(Tensor[] tensors, int dim=0) -> Tensor", cat);
  ops.composite("aten::stack(Tensor[] tensors, int dim=0) -> Tensor", stack);
  ops.composite("aten::_chunk_cat(Tensor[] tensors, int dim, int num_chunks) -> Tensor", cat_chunks);
  ops.composite("aten::constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor", pad_with_constant);
  for (int rank = 1; rank <= 3; ++rank) {
    const std::string rest = fmt::format("_pad{}d(Tensor self, SymInt[{}] padding) -> Tensor", rank, 2 * rank);
    ops.composite("aten::reflection" + rest, pad_with_edges<true>);
    ops.composite("aten::replication" + rest, pad_with_edges<false>);
  }
  ops.composite("aten::flip(Tensor self, int[] dims) -> Tensor", flip);
  ops.composite("aten::roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor", roll);
  ops.composite("aten::repeat(Tensor self, SymInt[] repeats) -> Tensor", repeat);
  ops.composite(
      "aten::slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> "
      "Tensor",
      replace_range);
  ops.composite("aten::select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor", replace_position);
}

}  // namespace fusee
