// Composites that come down to matrix products.

#include <algorithm>

#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Shape without_last(const Shape& sizes, int count) { return {sizes.begin(), sizes.end() - count}; }

Shape followed_by(Shape sizes, const Shape& more) {
  sizes.insert(sizes.end(), more.begin(), more.end());
  return sizes;
}

Tensor as_rows(const Tensor& x) { return reshape(x, {product(without_last(x.sizes(), 1)), x.size(-1)}); }

Tensor matmul(const Tensor& a, const Tensor& b) {
  require(a.rank() > 0 && b.rank() > 0, "matmul needs at least vectors");
  if (a.rank() == 1 && b.rank() == 1) return aten("dot", a, b);
  if (b.rank() == 1) return reshape(aten("mv", as_rows(a), b), without_last(a.sizes(), 1));
  if (b.rank() == 2) return reshape(aten("mm", as_rows(a), b), with_size(a.sizes(), a.rank() - 1, b.size(1)));
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), {b.rank() - 2});
  const Shape batch = broadcast_shapes(without_last(a.sizes(), 2), without_last(b.sizes(), 2));
  const auto matrices = [&](const Tensor& x) {
    return reshape(broadcast_to(x, followed_by(batch, {x.size(-2), x.size(-1)})),
                   {product(batch), x.size(-2), x.size(-1)});
  };
  return reshape(aten("bmm", matrices(a), matrices(b)), followed_by(batch, {a.size(-2), b.size(-1)}));
}

Tensor linear(const Tensor& x, const Tensor& weight, const std::optional<Tensor>& bias) {
  const Tensor matrix = transpose(weight, 0, -1);
  if (!bias) return matmul(x, matrix);
  if (x.rank() == 0 || weight.rank() != 2 || bias->rank() > 1) return aten("add.Tensor", matmul(x, matrix), *bias);
  return reshape(aten("addmm", *bias, as_rows(x), matrix), with_size(x.sizes(), x.rank() - 1, weight.size(0)));
}

/// Multiplies tensors of one rank, and sums over `summed`. Dimensions that a tensor lacks have size 1, then and now.
Tensor contract(Tensor a, Tensor b, const Dims& summed) {
  Dims batch, rows, columns, depth;
  for (int dim = 0; dim < a.rank(); ++dim) {
    const bool in_a = a.size(dim) != 1;
    const bool in_b = b.size(dim) != 1;
    if (contains(summed, dim) && in_a != in_b) {
      Tensor& only = in_a ? a : b;
      only = aten("sum.dim_IntList", only, Dims{dim}, true, only.dtype());
    }
    (contains(summed, dim) ? depth : in_a && in_b ? batch : in_a ? rows : columns).push_back(dim);
  }
  if (product(pick(a.sizes(), depth)) == 1) return aten("mul.Tensor", a, b);
  const auto joined = [](std::initializer_list<Dims> groups) {
    Dims all;
    for (const Dims& group : groups) all.insert(all.end(), group.begin(), group.end());
    return all;
  };
  const auto matrices = [&](const Tensor& x, const Dims& height, const Dims& width, const Dims& absent) {
    const auto size = [&](const Dims& dims) { return product(pick(x.sizes(), dims)); };
    const Tensor arranged = permute(x, joined({batch, height, width, absent}));
    return reshape(arranged,
                   batch.empty() ? Shape{size(height), size(width)} : Shape{size(batch), size(height), size(width)});
  };
  const Tensor result = matmul(matrices(a, rows, depth, columns), matrices(b, depth, columns, rows));
  const Shape sizes = followed_by(followed_by(pick(a.sizes(), joined({batch, rows})), pick(b.sizes(), columns)),
                                  Shape(depth.size(), 1));
  return permute(reshape(result, sizes), inverse_permutation(joined({batch, rows, columns, depth})));
}

/// A letter is its own label. Those of an ellipsis count down from -1 at its right end, so that they broadcast.
Dims labels_in(std::string_view term, int ellipsis_rank) {
  Dims labels;
  for (size_t i = 0; i < term.size(); ++i) {
    if (term.substr(i).starts_with("...")) {
      for (int label = -ellipsis_rank; label < 0; ++label) labels.push_back(label);
      i += 2;
    } else {
      labels.push_back(static_cast<unsigned char>(term[i]));
    }
  }
  return labels;
}

/// Gives `x` one dimension for each of `all`.
Tensor aligned(Tensor x, Dims labels, const Dims& all) {
  for (int i = 0; i < std::ssize(labels); ++i) {
    const auto again = std::find(labels.begin() + i + 1, labels.end(), labels[i]);
    if (again == labels.end()) continue;
    x = aten("movedim.int", aten("diagonal", x, 0, i, static_cast<int>(again - labels.begin())), -1, i);
    labels.erase(again);
    --i;
  }
  Dims order;
  for (int label : all) {
    if (!contains(labels, label)) {
      labels.push_back(label);
      x = unsqueeze(x, -1);
    }
    order.push_back(static_cast<int>(std::ranges::find(labels, label) - labels.begin()));
  }
  return permute(x, order);
}

Tensor contract_all(Tensors operands, const std::vector<Dims>& terms, const Dims& kept, const Dims& path) {
  Dims all = kept;
  for (const Dims& term : terms)
    for (int label : term)
      if (!contains(all, label)) all.push_back(label);
  for (size_t i = 0; i < operands.size(); ++i) operands[i] = aligned(operands[i], terms[i], all);
  Dims dropped = all_dims(static_cast<int>(all.size()));
  dropped.erase(dropped.begin(), dropped.begin() + std::ssize(kept));
  if (operands.size() == 1 && !dropped.empty()) return aten("sum.dim_IntList", operands[0], dropped);
  for (size_t step = 0; operands.size() > 1; step += 2) {
    const auto [first, second] =
        path.empty() ? std::pair(0, 1) : std::pair<int, int>(std::minmax(path.at(step), path.at(step + 1)));
    require(first >= 0 && first < second && second < std::ssize(operands), "einsum has a wrong path");
    const Tensor a = operands[first];
    const Tensor b = operands[second];
    operands.erase(operands.begin() + second);
    operands.erase(operands.begin() + first);
    Dims summed = dropped;
    std::erase_if(summed, [&](int dim) {
      return std::ranges::any_of(operands, [&](const Tensor& x) { return x.size(dim) != 1; });
    });
    operands.insert(path.empty() ? operands.begin() : operands.end(), contract(a, b, summed));
  }
  return squeeze(operands.at(0), dropped);
}

Tensor einsum(std::string equation, const Tensors& operands, const std::optional<Dims>& path) {
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string_view rest = std::string_view(equation).substr(0, arrow);
  std::vector<Dims> terms;
  std::map<int, int> uses;
  int ellipsis_rank = 0;
  for (const Tensor& x : operands) {
    const std::string_view term = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(term.size() + 1, rest.size()));
    const int unnamed = x.rank() - static_cast<int>(labels_in(term, 0).size());
    require(std::ssize(terms.emplace_back(labels_in(term, unnamed))) == x.rank(), "einsum needs a label per dimension");
    ellipsis_rank = std::max(ellipsis_rank, unnamed);
    for (int label : terms.back()) ++uses[label];
  }
  Dims kept;
  for (const auto& [label, count] : uses)
    if (label < 0 || count == 1) kept.push_back(label);
  if (arrow != std::string::npos) kept = labels_in(equation.substr(arrow + 2), ellipsis_rank);
  for (int label : kept) require(uses.erase(label) == 1, "einsum's result has a wrong label");
  return contract_all(operands, terms, kept, path.value_or(Dims()));
}

Tensor tensordot(const Tensor& a, const Tensor& b, const Dims& of_a, const Dims& of_b) {
  require(of_a.size() == of_b.size(), "tensordot needs pairs of dimensions");
  Dims kept = all_dims(a.rank() + b.rank());
  const Dims left(kept.begin(), kept.begin() + a.rank());
  Dims right(kept.begin() + a.rank(), kept.end());
  for (size_t i = 0; i < of_a.size(); ++i) {
    std::erase(kept, std::exchange(right.at(wrap_dim(of_b[i], b.rank())), wrap_dim(of_a[i], a.rank())));
    std::erase(kept, wrap_dim(of_a[i], a.rank()));
  }
  return contract_all({a, b}, {left, right}, kept, {});
}

Tensor kronecker(const Tensor& a, const Tensor& b) {
  Shape left, right, sizes;
  for (int dim = -std::max(a.rank(), b.rank()); dim < 0; ++dim) {
    left.insert(left.end(), {dim < -a.rank() ? 1 : a.size(dim), 1});
    right.insert(right.end(), {1, dim < -b.rank() ? 1 : b.size(dim)});
    sizes.push_back(left[left.size() - 2] * right.back());
  }
  return reshape(aten("mul.Tensor", reshape(a, left), reshape(b, right)), sizes);
}

}  // namespace

void define_product_composites(Registry& ops) {
  ops.composite("aten::matmul(Tensor self, Tensor other) -> Tensor", matmul);
  ops.composite("aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", linear);
  ops.composite("aten::einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor", einsum);
  ops.composite("aten::tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor", tensordot);
  ops.composite("aten::kron(Tensor self, Tensor other) -> Tensor", kronecker);
  ops.composite("aten::outer(Tensor self, Tensor vec2) -> Tensor",
                [](const Tensor& a, const Tensor& b) { return aten("mul.Tensor", unsqueeze(a, 1), b); });
  ops.composite("aten::inner(Tensor self, Tensor other) -> Tensor", [](const Tensor& a, const Tensor& b) {
    return a.rank() == 0 || b.rank() == 0 ? aten("mul.Tensor", a, b) : tensordot(a, b, {-1}, {-1});
  });
  ops.composite("aten::linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor",
                [](Any a, Any b, int dim) { return aten("sum.dim_IntList", aten("mul.Tensor", a, b), Dims{dim}); });
  ops.composite("aten::bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor",
                [](const Tensor& a, const Tensor& b, const Tensor& weight, Any bias) {
                  const Tensor result = einsum("...i,oij,...j->...o", {a, weight, b}, std::nullopt);
                  return bias.is_none() ? result : aten("add.Tensor", result, bias);
                });
}

}  // namespace fusee
