#include "ops/factorizations.h"

#include "ops/arithmetic.h"
#include "ops/iteration.h"
#include "ops/shapes.h"

namespace fusee {
namespace {

Shape batch_of(const Tensor& x) {
  require(x.rank() >= 2, "a {} holds no matrices", x.type.str());
  return {x.sizes().begin(), x.sizes().end() - 2};
}

Shape matrices_in(Shape batch, const Sym& rows, const Sym& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Tensor row(const Tensor& packed, const Operand& k) { return slice_at(packed, 1, k); }
Tensor column(const Tensor& packed, const Operand& k) { return slice_at(packed, 2, k); }
Tensor element(const Tensor& packed, const Operand& k) { return column(row(packed, k), k); }

Shape resized(const Tensor& packed, const Sym& rows, const Sym& columns) {
  return {packed.size(0), rows, columns, packed.size(3)};
}

/// One row of each matrix, chosen by data.
Tensor row_at(const Tensor& packed, const Tensor& index) {
  return gather(packed, indices_along(1, broadcast_to(index, resized(packed, 1, packed.size(2)))));
}

/// The vector of reflection `k`, whose elements below the diagonal are those of `stored`.
Tensor householder_vector(const Tensor& stored, const Operand& k) {
  const Tensor i = row_numbers(stored);
  return where(less(k, i), stored, cast(equal(i, k), stored.dtype()));
}

Tensor reflect(const Tensor& b, const Tensor& vector, const Tensor& factor) {
  return b - vector * (factor * reduce(vector * b, {1}, "sum"));
}

}  // namespace

MatrixBatch::MatrixBatch(const Tensor& x, const Tensor& other)
    : sizes_(broadcast_shapes(batch_of(x), batch_of(other))),
      // Either way is right for all sizes, so the example decides without a guard.
      is_innermost_(product(sizes_).hint() > std::max(x.size(-1).hint(), other.size(-1).hint())) {}

Tensor MatrixBatch::pack(const Tensor& matrices) const {
  const Tensor all = broadcast_to(matrices, matrices_in(sizes_, matrices.size(-2), matrices.size(-1)));
  const Shape batch = is_innermost_ ? Shape{1, product(sizes_)} : Shape{product(sizes_), 1};
  return cast(permute(reshape(all, matrices_in(batch, all.size(-2), all.size(-1))), {0, 2, 3, 1}),
              is_float(all.dtype()) ? DType::f64 : DType::i64);
}

Tensor MatrixBatch::matrices(const Tensor& packed, DType dtype) const {
  return reshape(permute(cast(packed, dtype), {0, 3, 1, 2}), matrices_in(sizes_, packed.size(1), packed.size(2)));
}

Tensor MatrixBatch::vectors(const Tensor& packed, DType dtype) const {
  return squeeze(matrices(packed, dtype), {static_cast<int>(sizes_.size()) + 1});
}

Tensor MatrixBatch::scalars(const Tensor& packed, DType dtype) const { return reshape(cast(packed, dtype), sizes_); }

Tensor row_numbers(const Tensor& packed) { return placed_at(iota(packed.size(1)), 1, 4); }
Tensor column_numbers(const Tensor& packed) { return placed_at(iota(packed.size(2)), 2, 4); }

Tensor diagonal_of(const Tensor& packed) {
  const Shape sizes = resized(packed, min(packed.size(1), packed.size(2)), 1);
  return gather(packed, {positions(sizes, 0), positions(sizes, 1), positions(sizes, 1), positions(sizes, 3)});
}

Tensor identity_like(const Tensor& packed, const Sym& columns) {
  const Shape sizes = resized(packed, packed.size(1), columns);
  return cast(equal(positions(sizes, 1), positions(sizes, 2)), packed.dtype());
}

Factored factor_lu(const Tensor& a, DType dtype) {
  const Sym steps = min(a.size(1), a.size(2));
  const Tensor no_pivots = full({DType::i64, resized(a, steps, 1)}, 0);
  const Tensors state =
      iterate(steps, {a, no_pivots}, false, [dtype](const Operand& k, const Tensors& last) -> Tensors {
        const Tensor& m = last[0];
        const Tensor i = row_numbers(m);
        const Tensor j = column_numbers(m);
        const Tensor chosen = reduce(where(less(i, k), -1, abs(column(m, k))), {1}, "argmax");
        const Tensor pivot_row = row_at(m, chosen);
        const auto swapped = [&](const Tensor& x) { return where(equal(i, chosen), row(x, k), x); };
        const Tensor pivot = column(pivot_row, k);
        const Tensor factors = swapped(column(m, k)) / where(equal(pivot, 0), 1, pivot);
        const Tensor old = swapped(m);
        Tensor rest = old - factors * pivot_row;
        // What is left far below the digits of the operand is our own rounding, and would hide a singular matrix.
        if (dtype != DType::f64) rest = where(less(abs(rest), abs(old) * 0x1p-44), 0, rest);
        const Tensor below = where(less(j, k), old, where(equal(j, k), factors, rest));
        return {where(less(i, k), m, where(equal(i, k), pivot_row, below)),
                where(equal(row_numbers(last[1]), k), chosen, last[1])};
      });
  return {state[0], state[1]};
}

Tensor order_after_swaps(const Tensor& pivots, const Sym& rows, bool inverts) {
  // Each row is followed through the swaps, which gives the inverse of the order that they leave.
  const Tensor start = positions(resized(pivots, rows, 1), 1);
  return iterate(pivots.size(1), {start}, !inverts, [&](const Operand& k, const Tensors& last) {
    return Tensors{where(equal(last[0], k), row(pivots, k), where(equal(last[0], row(pivots, k)), k, last[0]))};
  })[0];
}

Tensor factor_cholesky(const Tensor& a) {
  const Tensor factor = iterate(a.size(1), {a}, false, [](const Operand& k, const Tensors& last) {
    const Tensor& m = last[0];
    const Tensor j = column_numbers(m);
    const Tensor root = sqrt(element(m, k));
    const Tensor own = where(equal(row_numbers(m), k), root, column(m, k) / root);
    return Tensors{where(less(j, k), m, where(equal(j, k), own, m - own * transpose(own, 1, 2)))};
  })[0];
  return where(less(row_numbers(a), column_numbers(a)), 0, factor);
}

Tensor solve_triangular(const Tensor& a, const Tensor& b, Triangle triangle) {
  return iterate(b.size(1), {b}, triangle.is_upper, [&](const Operand& k, const Tensors& last) {
    const Tensor& x = last[0];
    const Tensor i = row_numbers(x);
    const Tensor solved = triangle.has_unit_diagonal ? row(x, k) : row(x, k) / element(a, k);
    const Tensor is_open = triangle.is_upper ? less(i, k) : less(k, i);
    return Tensors{where(is_open, x - column(a, k) * solved, where(equal(i, k), solved, x))};
  })[0];
}

Factored factor_qr(const Tensor& a) {
  const Sym steps = min(a.size(1), a.size(2));
  const Tensor no_factors = full({a.dtype(), resized(a, steps, 1)}, 0);
  const Tensors state = iterate(steps, {a, no_factors}, false, [](const Operand& k, const Tensors& last) -> Tensors {
    const Tensor& m = last[0];
    const Tensor i = row_numbers(m);
    const Tensor j = column_numbers(m);
    const Tensor first = element(m, k);
    const Tensor below = where(less(k, i), column(m, k), 0);
    // Scaled, so that the squares neither overflow nor vanish.
    const Tensor largest = reduce(abs(below), {1}, "max");
    const Tensor is_done = equal(largest, 0);
    const Tensor norm = largest * sqrt(reduce(power(below / largest, 2), {1}, "sum"));
    const Tensor image = where(is_done, first, -libm("copysign", libm("hypot", first, norm), first));
    const Tensor factor = where(is_done, 0, (image - first) / image);
    const Tensor vector = householder_vector(below / where(is_done, 1, first - image), k);
    const Tensor own = where(equal(i, k), image, vector);
    return {where(less(j, k) | less(i, k), m, where(equal(j, k), own, reflect(m, vector, factor))),
            where(equal(row_numbers(last[1]), k), factor, last[1])};
  });
  return {state[0], state[1]};
}

Tensor multiply_by_q(const Factored& qr, const Tensor& b, bool transposes) {
  return iterate(qr.steps.size(1), {b}, !transposes, [&](const Operand& k, const Tensors& last) {
    return Tensors{reflect(last[0], householder_vector(column(qr.matrices, k), k), row(qr.steps, k))};
  })[0];
}

}  // namespace fusee
