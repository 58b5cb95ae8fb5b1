#include "ops/shapes.h"

#include <algorithm>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/primitives.h"

namespace fusee {
namespace {

// A question about a number from data would tie the graph to one answer, so these compute instead of asking.

Sym least_of(const Sym& a, const Sym& b) {
  if (!depends_on_data(a - b)) return is_at_most(a, b) ? a : b;
  return is_known_at_most(a, b) ? a : is_known_at_most(b, a) ? b : min(a, b);
}

Sym not_negative(const Sym& a) {
  if (!depends_on_data(a)) return is_at_most(0, a) ? a : 0;
  return is_known_at_most(0, a) ? a : max(a, 0);
}

Sym counted_from_front(const Sym& length, const Sym& position) {
  if (!depends_on_data(position)) return is_at_most(0, position) ? position : position + length;
  if (is_known_at_most(0, position)) return position;
  return position + length * (is_known_at_most(position, -1) ? 1 : min(max(-position, 0), 1));
}

}  // namespace

int wrap_dim(int dim, int rank) {
  const int count = std::max(rank, 1);
  require(dim >= -count && dim < count, "a tensor of rank {} has no dimension {}", rank, dim);
  return dim < 0 ? dim + count : dim;
}

Shape with_size(Shape sizes, int dim, const Sym& size) {
  sizes.at(dim) = size;
  return sizes;
}

Tensor reshape(const Tensor& x, const Shape& sizes) {
  if (x.sizes() == sizes) return x;
  if (!assume_equal(x.numel(), product(sizes))) fail("a {} cannot be reshaped to {}", x.type.str(), text_of(sizes));
  return call_primitive(Prim::reshape, {x}, {sizes});
}

Tensor permute(const Tensor& x, const Dims& dims) {
  return dims == all_dims(x.rank()) ? x : call_primitive(Prim::permute, {x}, {as_shape(dims)});
}

Tensor transpose(const Tensor& x, int a, int b) {
  if (x.rank() == 0) return x;
  Dims dims = all_dims(x.rank());
  std::swap(dims[wrap_dim(a, x.rank())], dims[wrap_dim(b, x.rank())]);
  return permute(x, dims);
}

Tensor unsqueeze(const Tensor& x, int dim) {
  Shape sizes = x.sizes();
  sizes.insert(sizes.begin() + wrap_dim(dim, x.rank() + 1), 1);
  return reshape(x, sizes);
}

Tensor squeeze(const Tensor& x, const Dims& dims) {
  Dims kept = all_dims(x.rank());
  std::erase_if(kept, [&](int dim) { return contains(dims, dim); });
  return reshape(x, pick(x.sizes(), kept));
}

Tensor at_least_1d(const Tensor& x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Tensor slice(const Tensor& x, int dim, const Sym& start, const Sym& size, const Sym& step) {
  if (start == 0 && step == 1 && size == x.size(dim)) return x;
  return call_primitive(Prim::slice, {x}, {Sym(dim), start, size, step});
}

Tensor slice_scatter(const Tensor& x, const Tensor& part, int dim, const Sym& start, const Sym& step) {
  return call_primitive(Prim::slice_scatter, {x, part}, {Sym(dim), start, step});
}

Tensor window(const Tensor& x, int dim, const Sym& count, const Sym& step, const Sym& size, const Sym& dilation) {
  return call_primitive(Prim::window, {x}, {Sym(dim), count, step, size, dilation});
}

Tensor concat(Tensors parts, int dim) {
  const Tensor first = parts.at(0);
  std::erase_if(parts, [&](const Tensor& part) { return part.size(dim) == 0; });
  if (parts.size() <= 1) return parts.empty() ? first : parts[0];
  // A part's position is the sum of all lengths before it. If each is a symbol of its own, the code for all those sums
  // grows with the square of their number. Joining such parts in bunches first avoids that, for one more copy.
  constexpr size_t bunch = 64;
  constexpr size_t most_terms = 512;
  std::vector<Term> terms;
  for (const Tensor& part : parts) std::ranges::copy(part.size(dim).terms(), std::back_inserter(terms));
  const Sym length(0, std::move(terms));
  if (parts.size() <= bunch || length.terms().size() <= most_terms)
    return call_primitive(Prim::concat, std::move(parts), {Sym(dim)});
  Tensors bunches;
  for (size_t start = 0; start < parts.size(); start += bunch) {
    const std::span some = std::span(parts).subspan(start, std::min(bunch, parts.size() - start));
    bunches.push_back(concat({some.begin(), some.end()}, dim));
  }
  return concat(std::move(bunches), dim);
}

Tensor pad(const Tensor& x, int dim, const Sym& before, const Sym& after, const Operand& value) {
  const Sym cut_before = is_at_most(0, before) ? 0 : -before;
  const Sym cut_after = is_at_most(0, after) ? 0 : -after;
  const Sym kept = x.size(dim) - cut_before - cut_after;
  require<Unsupported>(assume_at_most(0, kept), "the padding cuts more than the whole dimension");
  const Tensor part = slice(x, dim, cut_before, kept);
  const Sym size = x.size(dim) + before + after;
  if (size == kept) return part;
  const Tensor background = full({x.dtype(), with_size(x.sizes(), dim, size)}, value);
  return kept == 0 ? background : slice_scatter(background, part, dim, before + cut_before);
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape sizes = a;
  auto size = sizes.end() - std::ssize(b);
  for (const Sym& other : b) {
    // `broadcast_to` guards the choice. Of two equal sizes, a constant makes the better kernel.
    if (other != 1 && (*size == 1 || (size->hint() == 1 && other.hint() != 1) ||
                       (other.is_constant() && other.hint() == size->hint())))
      *size = other;
    ++size;
  }
  return sizes;
}

Tensor broadcast_to(const Tensor& x, const Shape& sizes) {
  if (x.sizes() == sizes) return x;
  const auto refuse = [&] { fail("a {} cannot be broadcast to {}", x.type.str(), text_of(sizes)); };
  if (x.rank() > std::ssize(sizes)) refuse();
  Shape aligned(sizes.size() - x.rank(), 1);
  for (const Sym& size : x.sizes()) {
    const Sym& wanted = sizes[aligned.size()];
    const bool repeats = size == 1 || !assume_equal(size, wanted);
    if (repeats && !assume_equal(size, 1)) refuse();
    aligned.push_back(repeats ? 1 : wanted);
  }
  const Tensor source = reshape(x, aligned);
  return aligned == sizes ? source : call_primitive(Prim::expand, {source}, {sizes});
}

Tensor placed_at(const Tensor& x, int dim, int rank) {
  require(dim + x.rank() <= rank, "a tensor of rank {} does not fit from dimension {} of {}", x.rank(), dim, rank);
  Shape sizes(rank, 1);
  std::ranges::copy(x.sizes(), sizes.begin() + dim);
  return reshape(x, sizes);
}

Tensor iota(const Sym& size) { return call_primitive(Prim::iota, {}, {size}); }

Tensor positions(const Shape& sizes, int dim) {
  return broadcast_to(placed_at(iota(sizes.at(dim)), dim, static_cast<int>(sizes.size())), sizes);
}

Tensor gather(const Tensor& x, Tensors indices) {
  indices.insert(indices.begin(), x);
  return call_primitive(Prim::gather, std::move(indices));
}

Tensor take(const Tensor& x, int dim, const Tensor& index) {
  Shape sizes = x.sizes();
  sizes.insert(sizes.erase(sizes.begin() + dim), index.sizes().begin(), index.sizes().end());
  Tensors indices;
  for (int source = 0; source < x.rank(); ++source)
    indices.push_back(source == dim ? broadcast_to(placed_at(index, dim, static_cast<int>(sizes.size())), sizes)
                                    : positions(sizes, source < dim ? source : source + index.rank() - 1));
  return gather(x, std::move(indices));
}

Tensor scatter(const Tensor& x, const Tensor& values, Tensors indices, const std::string& combine) {
  indices.insert(indices.begin(), {x, values});
  if (combine != replacing && combine != "sum")
    return call_primitive(Prim::scatter_reduce, std::move(indices), {combine});
  return call_primitive(Prim::scatter, std::move(indices), {combine == "sum"});
}

Tensors indices_along(int dim, const Tensor& index) {
  Tensors indices;
  for (int other = 0; other < index.rank(); ++other)
    indices.push_back(other == dim ? index : positions(index.sizes(), other));
  return indices;
}

Range range_of(const Sym& length, const std::optional<Sym>& start, const std::optional<Sym>& end, const Sym& step) {
  require(assume_at_most(1, step), "a slice's step must be positive");
  // PyTorch spells an open end as the largest integer, which would overflow in a guard.
  constexpr int64_t beyond_any_size = int64_t{1} << 60;
  const auto clamped = [&](const Sym& position) -> Sym {
    if (position.is_constant() && position.constant() >= beyond_any_size) return length;
    if (position.is_constant() && position.constant() <= -beyond_any_size) return 0;
    return least_of(not_negative(counted_from_front(length, position)), length);
  };
  const Sym first = start ? clamped(*start) : 0;
  const Sym last = end ? clamped(*end) : length;
  if (!depends_on_data(last - first)) return {first, is_at_most(first, last) ? (last - first - 1) / step + 1 : 0};
  // An empty example would lead later operators to their special cases. An end further out stands for an open one.
  constexpr int64_t largest_example = 1 << 16;
  if (start && end && end->hint() <= largest_example) prefer({last - first - 2, length - *end});
  prefer({last - first - 2});
  return {first, (not_negative(last - first) - 1) / step + 1};
}

Sym position_of(const Sym& length, const Sym& index) {
  const Sym position = counted_from_front(length, index);
  require<IndexOutOfRange>(assume_at_most(0, position) && assume_at_most(position + 1, length),
                           "index {} is out of range for a dimension of size {}", index.hint(), length.hint());
  return position;
}

}  // namespace fusee
