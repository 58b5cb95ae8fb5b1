// The operators of `torch.linalg` that solve and factor, with LAPACK's conventions for pivots and status numbers.

#include "ops/linear_algebra.h"

#include <algorithm>
#include <cmath>

#include "dispatch/control_flow.h"
#include "dispatch/trace.h"
#include "ops/arithmetic.h"
#include "ops/factorizations.h"
#include "ops/iteration.h"
#include "ops/operators.h"
#include "ops/primitives.h"
#include "ops/promotion.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

constexpr const char* singular = "a matrix is singular";

Tensor transposed(const Tensor& x, bool transposes = true) { return transposes ? transpose(x, -2, -1) : x; }

/// What stands for a result that was not asked for.
Tensor nothing(DType dtype) { return full({dtype, {0}}, 0); }

MatrixBatch batch_of(const Tensor& a, const Tensor& b) {
  require<Unsupported>(a.dtype() == b.dtype() && (a.dtype() == DType::f32 || a.dtype() == DType::f64),
                       "it needs matrices of one dtype, which is f32 or f64");
  return {a, b};
}

/// LAPACK's status: the first step that fails, counted from 1, or 0.
Tensor first_failure(const MatrixBatch& batch, const Tensor& fails) {
  const Tensor first = reduce(pad(cast(fails, DType::i32), 1, 1, 0, 0), {1}, "argmax");
  return batch.scalars(first, DType::i32);
}

/// An LU factorisation, still in f64, with the batch's own sizes.
struct Lu {
  Tensor matrices;
  /// Counted from 0.
  Tensor pivots;
  Tensor info;
};

Lu lu_of(const Tensor& a, bool checks) {
  const MatrixBatch batch = batch_of(a, a);
  const Factored lu = factor_lu(batch.pack(a), a.dtype());
  const Tensor info = first_failure(batch, equal(diagonal_of(lu.matrices), 0));
  if (checks) check_status(info, singular);
  return {batch.matrices(lu.matrices, DType::f64), batch.vectors(lu.steps, DType::i64), info};
}

Tensor pivots_from_lapack(const Tensor& pivots, const Sym& rows) {
  return call_primitive(Prim::check_index, {cast(pivots, DType::i64) - 1}, {rows, false});
}

Tensor pivots_for_lapack(const Lu& lu) { return cast(lu.pivots + 1, DType::i32); }

/// Solves `a x = b`, or the same with the transpose of `a`.
Tensor solve_by_lu(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool transposes) {
  const MatrixBatch batch(lu, b);
  const Tensor factors = batch.pack(transposed(lu, transposes));
  const Tensor order = order_after_swaps(batch.pack(unsqueeze(pivots, -1)), b.size(-2), transposes);
  const auto reordered = [&](const Tensor& x) { return gather(x, indices_along(1, broadcast_to(order, x.sizes()))); };
  Tensor x = transposes ? batch.pack(b) : reordered(batch.pack(b));
  x = solve_triangular(factors, x, {.is_upper = false, .has_unit_diagonal = !transposes});
  x = solve_triangular(factors, x, {.is_upper = true, .has_unit_diagonal = transposes});
  return batch.matrices(transposes ? reordered(x) : x, b.dtype());
}

Tensor identity_for(const Tensor& a) {
  return cast(equal(positions(a.sizes(), a.rank() - 2), positions(a.sizes(), a.rank() - 1)), a.dtype());
}

Tensors lu_factor(const Tensor& a, bool pivots, bool checks) {
  require<Unsupported>(pivots, "it has no kernel without pivoting");
  const Lu lu = lu_of(a, checks);
  return {cast(lu.matrices, a.dtype()), pivots_for_lapack(lu), lu.info};
}

Tensors lu_unpack(const Tensor& lu, const Tensor& pivots, bool gives_triangles, bool gives_permutation) {
  const MatrixBatch batch(lu);
  const Sym& rows = lu.size(-2);
  const Sym steps = min(rows, lu.size(-1));
  Tensors results(3, nothing(lu.dtype()));
  if (gives_permutation) {
    const Tensor order = order_after_swaps(batch.pack(unsqueeze(pivots_from_lapack(pivots, rows), -1)), rows, true);
    results[0] = batch.matrices(equal(order, transpose(row_numbers(order), 1, 2)), lu.dtype());
  }
  if (gives_triangles) {
    const Tensor i = positions(lu.sizes(), lu.rank() - 2);
    const Tensor j = positions(lu.sizes(), lu.rank() - 1);
    results[1] = slice(where(less(j, i), lu, identity_for(lu)), lu.rank() - 1, 0, steps);
    results[2] = slice(where(less(j, i), 0, lu), lu.rank() - 2, 0, steps);
  }
  return results;
}

Tensors lu_in_parts(const Tensor& a, bool pivots) {
  const Tensors factored = lu_factor(a, pivots, false);
  return lu_unpack(factored[0], factored[1], true, true);
}

Tensor lu_solve(const Tensor& lu, const Tensor& pivots, const Tensor& b, bool from_left, bool adjoint) {
  const Tensor swaps = pivots_from_lapack(pivots, lu.size(-2));
  return transposed(solve_by_lu(lu, swaps, transposed(b, !from_left), from_left == adjoint), !from_left);
}

Tensors solve(const Tensor& a, const Tensor& b, bool from_left, bool checks) {
  const bool is_vector = b.rank() == 1 || (b.rank() + 1 == a.rank() &&
                                           std::equal(b.sizes().begin(), b.sizes().end(), a.sizes().begin(), is_equal));
  const Lu lu = lu_of(a, checks);
  const Tensor columns = is_vector ? unsqueeze(b, -1) : transposed(b, !from_left);
  const Tensor x = solve_by_lu(lu.matrices, lu.pivots, columns, !from_left);
  return {is_vector ? squeeze(x, {x.rank() - 1}) : transposed(x, !from_left), cast(lu.matrices, a.dtype()),
          pivots_for_lapack(lu), lu.info};
}

Tensors invert(const Tensor& a, bool checks) {
  const Lu lu = lu_of(a, checks);
  return {solve_by_lu(lu.matrices, lu.pivots, identity_for(a), false), lu.info};
}

/// Packed numbers whose product is the determinant: U's diagonal, negated where rows were swapped.
Tensor determinant_factors(const MatrixBatch& batch, const Tensor& a) {
  const Factored lu = factor_lu(batch.pack(a), a.dtype());
  const Tensor diagonal = diagonal_of(lu.matrices);
  return where(equal(lu.steps, row_numbers(lu.steps)), diagonal, -diagonal);
}

/// This and the next leave out the factorisation, which serves only gradients.
Tensors determinant(const Tensor& a) {
  const MatrixBatch batch = batch_of(a, a);
  return {batch.scalars(reduce(determinant_factors(batch, a), {1}, "prod"), a.dtype())};
}

Tensors log_determinant(const Tensor& a) {
  const MatrixBatch batch = batch_of(a, a);
  const Tensor factors = determinant_factors(batch, a);
  return {batch.scalars(reduce(operators().at("aten::sign").call(factors), {1}, "prod"), a.dtype()),
          batch.scalars(reduce(log(abs(factors)), {1}, "sum"), a.dtype())};
}

Tensors cholesky(const Tensor& a, bool is_upper, bool checks) {
  const MatrixBatch batch = batch_of(a, a);
  const Tensor factor = factor_cholesky(batch.pack(transposed(a, is_upper)));
  const Tensor info = first_failure(batch, ~less(0, diagonal_of(factor)));
  if (checks) check_status(info, "a matrix is not positive-definite");
  return {transposed(batch.matrices(factor, a.dtype()), is_upper), info};
}

Tensor cholesky_solve(const Tensor& b, const Tensor& factor, bool is_upper) {
  const MatrixBatch batch = batch_of(factor, b);
  const Tensor lower = batch.pack(transposed(factor, is_upper));
  const Tensor halfway = solve_triangular(lower, batch.pack(b), {.is_upper = false});
  return batch.matrices(solve_triangular(transpose(lower, 1, 2), halfway, {.is_upper = true}), b.dtype());
}

Tensor cholesky_inverse(const Tensor& factor, bool is_upper) {
  const MatrixBatch batch(factor);
  check_status(first_failure(batch, equal(diagonal_of(batch.pack(factor)), 0)), singular);
  return cholesky_solve(identity_for(factor), factor, is_upper);
}

Tensor solve_by_substitution(const Tensor& a, const Tensor& b, bool is_upper, bool from_left, bool has_unit_diagonal) {
  const MatrixBatch batch = batch_of(a, b);
  const Tensor x = solve_triangular(batch.pack(transposed(a, !from_left)), batch.pack(transposed(b, !from_left)),
                                    {is_upper == from_left, has_unit_diagonal});
  return transposed(batch.matrices(x, b.dtype()), !from_left);
}

Tensors triangular_solve(const Tensor& b, const Tensor& a, bool is_upper, bool transposes, bool has_unit_diagonal) {
  const Tensor x = solve_by_substitution(transposed(a, transposes), b, is_upper != transposes, true, has_unit_diagonal);
  return {x, broadcast_to(a, with_size(x.sizes(), x.rank() - 1, a.size(-1)))};
}

Tensors qr_packed(const Tensor& a) {
  const MatrixBatch batch = batch_of(a, a);
  const Factored qr = factor_qr(batch.pack(a));
  return {batch.matrices(qr.matrices, a.dtype()), batch.vectors(qr.steps, a.dtype())};
}

Tensors qr_in_parts(const Tensor& a, const std::string& mode) {
  const MatrixBatch batch = batch_of(a, a);
  const Factored qr = factor_qr(batch.pack(a));
  const Sym inner = mode == "complete" ? a.size(-2) : qr.steps.size(1);
  const Tensor r =
      slice(where(less(column_numbers(qr.matrices), row_numbers(qr.matrices)), 0, qr.matrices), 1, 0, inner);
  return {mode == "r" ? nothing(a.dtype())
                      : batch.matrices(multiply_by_q(qr, identity_like(qr.matrices, inner), false), a.dtype()),
          batch.matrices(r, a.dtype())};
}

Tensor apply_q(const Tensor& vectors, const Tensor& factors, const Tensor& b, bool from_left, bool transposes) {
  const MatrixBatch batch = batch_of(vectors, b);
  const Factored qr{batch.pack(vectors), batch.pack(unsqueeze(factors, -1))};
  const Tensor product = multiply_by_q(qr, batch.pack(transposed(b, !from_left)), from_left == transposes);
  return transposed(batch.matrices(product, b.dtype()), !from_left);
}

/// Taylor's series of a matrix that was halved until its norm is below 1, and then as many squarings.
Tensor matrix_exponential(const Tensor& x) {
  constexpr int block = 4;
  require<Unsupported>(is_float(x.dtype()) && x.rank() >= 2, "it needs matrices in floating point");
  if (is_equal(x.numel(), 0) || x.size(-1) == 1) return widened(x, &exp);
  const Tensor a =
      reshape(cast(x, DType::f64), {product(std::span(x.sizes()).first(x.rank() - 2)), x.size(-1), x.size(-1)});
  const auto times = [](const Tensor& left, const Tensor& right) {
    return operators().at("aten::bmm").call(left, right);
  };
  const Tensor norm = reduce(reduce(abs(a), {1}, "sum"), {2}, "max");
  const Tensor is_finite = less(norm, infinity);
  const Tensor halvings = where(is_finite, elementwise(Prim::ceil, libm("log2", maximum(norm, 1))), 0);
  Tensors powers{identity_for(a), a * libm("exp2", -halvings)};
  while (powers.size() <= block) powers.push_back(times(powers.back(), powers[1]));
  // Paterson and Stockmeyer's scheme: Horner's, in the highest of those powers.
  const auto term = [&](int power, int degree) { return powers[power] * (1 / std::tgamma(degree + 1)); };
  Tensor sum = term(block, block * block);
  for (int first = block * (block - 1); first >= 0; first -= block) {
    for (int power = block - 1; power >= 0; --power) sum = sum + term(power, first + power);
    if (first > 0) sum = times(sum, powers[block]);
  }
  const Sym rounds = read_number(reduce(halvings, {0}, "max"), {.guess = 4, .lowest = 0});
  sum = iterate(rounds, {sum}, false, [&](const Operand& round, const Tensors& last) {
    return Tensors{where(less(round, cast(halvings, DType::i64)), times(last[0], last[0]), last[0])};
  })[0];
  return cast(reshape(where(is_finite, sum, NAN), x.sizes()), x.dtype());
}

}  // namespace

void check_status(const Tensor& info, const std::string& problem) {
  const Tensor failures = reduce(cast(not_equal(info, 0), DType::i64), all_dims(info.rank()), "sum");
  read_number(-failures, {.guess = 0, .lowest = 0, .problem = problem});
}

void define_linear_algebra(Registry& ops) {
  ops.composite(
      "aten::linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False) -> (Tensor LU, Tensor pivots, "
      "Tensor info)",
      lu_factor);
  ops.composite("aten::linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)", lu_in_parts);
  ops.composite(
      "aten::lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True) -> (Tensor P, "
      "Tensor L, Tensor U)",
      lu_unpack);
  ops.composite(
      "aten::linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor",
      lu_solve);
  ops.composite(
      "aten::_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, "
      "Tensor "
      "LU, Tensor pivots, Tensor info)",
      solve);
  ops.composite("aten::linalg_inv_ex(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)", invert);
  ops.composite("aten::_linalg_det(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)", determinant);
  ops.composite("aten::_linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)",
                log_determinant);

  ops.composite(
      "aten::linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)",
      cholesky);
  ops.composite("aten::cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor", cholesky_solve);
  ops.composite("aten::cholesky_inverse(Tensor self, bool upper=False) -> Tensor", cholesky_inverse);
  ops.composite(
      "aten::linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False) "
      "-> "
      "Tensor",
      solve_by_substitution);
  ops.composite(
      "aten::triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False) "
      "-> (Tensor solution, Tensor cloned_coefficient)",
      triangular_solve);

  ops.composite("aten::linalg_matrix_exp(Tensor self) -> Tensor", matrix_exponential);

  ops.composite("aten::geqrf(Tensor self) -> (Tensor a, Tensor tau)", qr_packed);
  ops.composite(R"(aten::linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R))", qr_in_parts);
  ops.composite(
      "aten::ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False) -> Tensor",
      apply_q);
  ops.composite("aten::linalg_householder_product(Tensor input, Tensor tau) -> Tensor",
                [](const Tensor& vectors, const Tensor& factors) {
                  return apply_q(vectors, factors, identity_for(vectors), true, false);
                });
}

}  // namespace fusee
