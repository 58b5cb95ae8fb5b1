// Dense factorisations and substitution, as in Golub and Van Loan's "Matrix Computations". Each step updates whole
// matrices under masks, so that all steps have the same kernels, and the matrices of a batch share vector lanes.
#pragma once

#include "dispatch/value.h"

namespace fusee {

/// How a batch of matrices is laid out for the functions below: as [outer, rows, columns, inner], where the batch is
/// one of `outer` and `inner`, and the other has size 1. Vectors are columns.
class MatrixBatch {
 public:
  /// For matrices like those of `x`, broadcast against those of `other`.
  explicit MatrixBatch(const Tensor& x) : MatrixBatch(x, x) {}
  MatrixBatch(const Tensor& x, const Tensor& other);

  /// Floats are widened to f64, so that the order of the arithmetic does not show in results of f32.
  Tensor pack(const Tensor& matrices) const;
  Tensor matrices(const Tensor& packed, DType dtype) const;
  Tensor vectors(const Tensor& packed, DType dtype) const;
  Tensor scalars(const Tensor& packed, DType dtype) const;

 private:
  Shape sizes_;
  bool is_innermost_;
};

/// Each element's row or column, in a shape that broadcasts against the packed matrices.
Tensor row_numbers(const Tensor& packed);
Tensor column_numbers(const Tensor& packed);
Tensor diagonal_of(const Tensor& packed);
/// Matrices like `packed`, of this many columns, with ones on the diagonal and zeros elsewhere.
Tensor identity_like(const Tensor& packed, const Sym& columns);

struct Factored {
  /// Both triangles, or R above the Householder vectors, as LAPACK stores them.
  Tensor matrices;
  /// For each step: the row that it swaps with its own, counted from 0, or the factor of its reflection.
  Tensor steps;
};

/// LU with partial pivoting. `dtype` is that in which the elements were given.
Factored factor_lu(const Tensor& a, DType dtype);
/// For each of `rows` rows, the one that takes its place in those swaps, or in their inverse.
Tensor order_after_swaps(const Tensor& pivots, const Sym& rows, bool inverts);

/// The lower factor, from the lower triangle. From the first minor that is not positive, its diagonal is not either.
Tensor factor_cholesky(const Tensor& a);

struct Triangle {
  bool is_upper;
  bool has_unit_diagonal = false;
};
/// Solves `a x = b`, reading only one triangle of `a`.
Tensor solve_triangular(const Tensor& a, const Tensor& b, Triangle triangle);

/// QR by Householder reflections.
Factored factor_qr(const Tensor& a);
/// Q or its transpose, times `b`.
Tensor multiply_by_q(const Factored& qr, const Tensor& b, bool transposes);

}  // namespace fusee
