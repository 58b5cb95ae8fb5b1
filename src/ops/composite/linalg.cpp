// Composites of `torch.linalg`.

#include <algorithm>
#include <cmath>

#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/composite/composites.h"
#include "ops/linear_algebra.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Tensor matrix_power(Tensor x, int64_t exponent) {
  if (exponent == 0) return broadcast_to(aten("eye", x.size(-1), x.dtype()), x.sizes());
  if (exponent < 0) x = aten("linalg_inv", x);
  std::optional<Tensor> result;
  for (; exponent != 0; exponent /= 2, x = aten("matmul", x, x))
    if (exponent % 2 != 0) result = result ? aten("matmul", *result, x) : x;
  return *result;
}

/// Multiplies in the order that takes the fewest operations in the example, found by dynamic programming.
Tensor multiply_chain(Tensors chain) {
  constexpr size_t longest = 256;
  require<Unsupported>(!chain.empty() && chain.size() <= longest, "multi_dot takes from 1 to {} matrices", longest);
  Dims added;
  if (chain.front().rank() == 1) added.push_back(0);
  if (chain.back().rank() == 1) added.push_back(1);
  for (const int dim : added)
    (dim == 0 ? chain.front() : chain.back()) = unsqueeze(chain[dim * (chain.size() - 1)], dim);
  // Round `length` finds the best product of each run of so many matrices. Those that lose are dead code.
  struct Product {
    Tensor value;
    double cost = 0;
  };
  std::vector<std::vector<Product>> runs(1);
  for (const Tensor& matrix : chain) runs[0].push_back({matrix});
  for (size_t length = 1; length < chain.size(); ++length) {
    runs.emplace_back();
    for (size_t first = 0; first + length < chain.size(); ++first) {
      const auto halves = [&](size_t cut) {
        return std::tie(runs[cut][first], runs[length - 1 - cut][first + cut + 1]);
      };
      const auto cost = [&](size_t cut) {
        const auto& [a, b] = halves(cut);
        return a.cost + b.cost + double(a.value.numel().hint()) * double(b.value.size(1).hint());
      };
      size_t best = 0;
      for (size_t cut = 1; cut < length; ++cut) best = cost(cut) < cost(best) ? cut : best;
      const auto& [a, b] = halves(best);
      runs[length].push_back({aten("mm", a.value, b.value), cost(best)});
    }
  }
  return squeeze(runs.back()[0].value, added);
}

Tensor vandermonde(const Tensor& x, const std::optional<Sym>& columns) {
  const Tensor bases = unsqueeze(at_least_1d(x), -1);
  const int last = bases.rank() - 1;
  const Shape sizes = with_size(bases.sizes(), last, columns.value_or(bases.size(-2)) - 1);
  return pad(aten("cumprod", broadcast_to(bases, sizes), last), last, 1, 0, 1);
}

Tensor invert_tensor(const Tensor& x, int rows) {
  require(rows > 0 && rows <= x.rank(), "tensorinv has no {} dimensions to take as rows", rows);
  const Sym side = product(std::span(x.sizes()).first(rows));
  Shape sizes = x.sizes();
  std::ranges::rotate(sizes, sizes.begin() + rows);
  return reshape(aten("linalg_inv", reshape(x, {side, side})), sizes);
}

Tensor solve_tensor(Tensor a, const Tensor& b, const std::optional<Dims>& moved) {
  require(b.rank() <= a.rank(), "tensorsolve needs an operand of at least the other's rank");
  if (moved) {
    Dims ends;
    for (int dim = -static_cast<int>(moved->size()); dim < 0; ++dim) ends.push_back(dim);
    a = aten("movedim.intlist", a, *moved, ends);
  }
  return reshape(aten("linalg_solve", reshape(a, {b.numel(), b.numel()}), reshape(b, {b.numel()})),
                 {a.sizes().begin() + b.rank(), a.sizes().end()});
}

/// The norms of order 1 and infinity, and their opposites: the extreme sum of a column or a row.
Tensor matrix_norm(const Tensor& x, double order, const Dims& given, bool keeps, Any dtype) {
  require<Unsupported>(std::abs(order) != 2, "it has no kernel for singular values");
  Dims dims{wrap_dim(given.at(0), x.rank()), wrap_dim(given.at(1), x.rank())};
  if (std::abs(order) == infinity) std::swap(dims[0], dims[1]);
  Tensor sums = aten("linalg_vector_norm", x, 1, Dims{dims[0]}, true, dtype);
  if (order > 0 && is_equal(x.size(dims[1]), 0)) sums = pad(sums, dims[1], 0, 1, 0);
  const Tensor result = aten(order > 0 ? "amax" : "amin", sums, Dims{dims[1]}, true);
  return keeps ? result : squeeze(result, dims);
}

Tensor named_norm(Any x, const std::string& name, const std::optional<Dims>& dims, Any keeps, Any dtype) {
  require<Unsupported>(name == "fro", "it has no kernel for singular values");
  return aten("linalg_vector_norm", x, 2, dims.value_or(Dims{-2, -1}), keeps, dtype);
}

Tensor any_norm(const Tensor& x, std::optional<double> order, const std::optional<Dims>& dims, bool keeps, Any dtype) {
  if (order && (dims ? dims->size() == 2 : x.rank() == 2))
    return matrix_norm(x, *order, dims.value_or(Dims{0, 1}), keeps, dtype);
  return aten("linalg_vector_norm", x, order.value_or(2), dims, keeps, dtype);
}

void define_norms(Registry& ops) {
  constexpr std::string_view rest = "bool keepdim=False, *, ScalarType? dtype=None) -> Tensor";
  ops.composite(fmt::format("aten::linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, {}", rest), any_norm);
  ops.composite(fmt::format("aten::linalg_norm.ord_str(Tensor self, str ord, int[1]? dim=None, {}", rest), named_norm);
  ops.composite(fmt::format("aten::linalg_matrix_norm(Tensor self, Scalar ord, int[] dim=[-2, -1], {}", rest),
                matrix_norm);
  ops.composite(
      fmt::format(R"(aten::linalg_matrix_norm.str_ord(Tensor self, str ord="fro", int[] dim=[-2, -1], {})", rest),
      [](Any x, const std::string& name, const Dims& dims, Any keeps, Any dtype) {
        return named_norm(x, name, dims, keeps, dtype);
      });
}

}  // namespace

void define_linalg_composites(Registry& ops) {
  define_norms(ops);
  ops.composite("aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()",
                [](const Tensor& info, const std::string& name) {
                  check_status(info, fmt::format("{}: a matrix is singular, or not positive-definite", name));
                });
  ops.composite("aten::linalg_inv(Tensor A) -> Tensor", [](Any a) { return aten("linalg_inv_ex", a, true); });
  ops.composite("aten::linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor",
                [](Any a, Any is_upper) { return aten("linalg_cholesky_ex", a, is_upper, true); });
  ops.composite("aten::linalg_solve(Tensor A, Tensor B, *, bool left=True) -> Tensor",
                [](Any a, Any b, Any from_left) { return aten("_linalg_solve_ex", a, b, from_left, true); });
  ops.composite(
      "aten::linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor "
      "info)",
      [](Any a, Any b, Any from_left, Any checks) {
        const Tensors all = aten_all("_linalg_solve_ex", a, b, from_left, checks);
        return Tensors{all.front(), all.back()};
      });
  ops.composite("aten::linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)",
                [](Any a, Any pivots) {
                  const Tensors all = aten_all("linalg_lu_factor_ex", a, pivots, true);
                  return Tensors{all[0], all[1]};
                });
  ops.composite(
      "aten::_lu_with_info(Tensor self, bool pivot=True, bool check_errors=True) -> (Tensor LU, Tensor pivots, Tensor "
      "info)",
      [](Any a, Any pivots) { return aten_all("linalg_lu_factor_ex", a, pivots); });
  ops.composite("aten::lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor",
                [](Any b, Any lu, Any pivots) { return aten("linalg_lu_solve", lu, pivots, b); });
  ops.composite("aten::linalg_det(Tensor A) -> Tensor", [](Any a) { return aten("_linalg_det", a); });
  ops.composite("aten::linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)",
                [](Any a) { return aten_all("_linalg_slogdet", a); });
  ops.composite("aten::logdet(Tensor self) -> Tensor", [](Any a) {
    const Tensors parts = aten_all("_linalg_slogdet", a);
    return where(equal(parts[0], -1), NAN, parts[1]);
  });
  ops.composite("aten::linalg_matrix_power(Tensor self, int n) -> Tensor", matrix_power);
  ops.composite("aten::linalg_multi_dot(Tensor[] tensors) -> Tensor", multiply_chain);
  ops.composite("aten::linalg_vander(Tensor x, *, SymInt? N=None) -> Tensor", vandermonde);
  ops.composite("aten::linalg_tensorinv(Tensor self, int ind=2) -> Tensor", invert_tensor);
  ops.composite("aten::linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None) -> Tensor", solve_tensor);
}

}  // namespace fusee
