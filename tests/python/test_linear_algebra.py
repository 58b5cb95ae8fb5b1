"""Solving and factoring: unrolled for the smallest matrices, and as loops for the others."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, compiled, counting, needs_fusee, together
from torch import linalg

CLOSE = {"within": 1e-11}


def matrices(*sizes):
    return torch.randn(sizes, dtype=torch.float64)


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1])


SQUARE = {
    "inv": lambda a, b: linalg.inv(a),
    "solve": lambda a, b: linalg.solve(a, b),
    "solve from the right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "determinants": lambda a, b: (linalg.det(a), linalg.slogdet(a)),
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(positive(a), upper=True), upper=True),
    "triangular": lambda a, b: linalg.solve_triangular(a, b, upper=False, unitriangular=True),
}


@pytest.mark.parametrize("sizes", [(3, 3), (50, 4, 4), (2, 9, 9), (30, 6, 6)], ids=str)
def test_square_matrices(sizes):
    agree(together(SQUARE), matrices(*sizes), matrices(*sizes[:-1], 2), **CLOSE)


@pytest.mark.parametrize("sizes", [(2, 7, 3), (5, 8)], ids=str)
def test_rectangles(sizes):
    agree(lambda a: (linalg.lu(a), linalg.qr(a), linalg.qr(a, "complete")), matrices(*sizes), **CLOSE)


@needs_fusee
def test_one_compile_serves_any_size():
    calls = [(matrices(count, n, n), matrices(count, n, 2)) for count, n in [(3, 7), (40, 2), (2, 70)]]
    with counting() as grown:
        agree_at_sizes(lambda a, b: linalg.solve_ex(a, b), calls, within=1e-9)
    assert grown["graphs"] <= 2  # PyTorch asks whether `b` is a batch of vectors.


@needs_fusee
def test_large_matrices_run_in_pytorch_if_they_may():
    run = compiled(linalg.inv, dynamic=True, options={"fallback": True})
    with pytest.warns(UserWarning, match="faster for matrices of this size"):
        for size, fallbacks in [(5, 0), (60, 1), (7, 0)]:
            with counting() as grown:
                agree(linalg.inv, matrices(size, size), run=run, within=1e-9)
            assert grown["fallback_calls"] == fallbacks


def test_the_exponential_at_any_norm():
    scales = torch.tensor([0, 1e-9, 0.1, 1, 30, torch.nan])[:, None, None]
    agree(linalg.matrix_exp, (matrices(6, 5, 5) * scales), rtol=1e-9, atol=1e-14)
    rotations = torch.randn(100, 3, 3)
    agree(linalg.matrix_exp, rotations - rotations.mT, within=OPERATOR_BOUND)


@pytest.mark.parametrize("size", [3, 6])
def test_a_singular_matrix_raises(size):
    good = positive(torch.randn(2, size, size))
    bad = good.clone()
    bad[1, 1], bad[1, :, 1] = 0, 0
    for fn in (linalg.inv, linalg.cholesky, lambda a: linalg.inv_ex(a, check_errors=True)):
        run = compiled(fn)
        agree(fn, good, run=run, within=1e-4)
        with pytest.raises(RuntimeError, match=r"singular|positive-definite"):
            run(bad)
    agree(lambda a: (linalg.inv_ex(a).info, linalg.cholesky_ex(a).info, a.det()[1], a.slogdet()[1][1]), bad)


def test_rounding_does_not_hide_dependent_rows():
    agree(lambda a: (linalg.inv_ex(a).info, a.det()), torch.tensor([[[1.0, 2], [2, 4]], [[3, 3], [1, 1]]]))
