"""Fusee's kernels for linear algebra serve any size, but beyond small matrices LAPACK and cuSOLVER are much faster."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true

_FACTORING = """
    _linalg_det _linalg_slogdet _linalg_solve_ex cholesky_inverse geqrf linalg_cholesky_ex linalg_householder_product
    linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_qr lu_unpack ormqr
"""
_SUBSTITUTING = "cholesky_solve linalg_lu_solve linalg_solve_triangular triangular_solve"
# On the CPU, and on CUDA, where each step of a loop costs several launches.
MOST_ROWS = {
    f"aten::{name}": limits
    for names, limits in [(_FACTORING, (16, 4)), (_SUBSTITUTING, (32, 4)), ("linalg_matrix_exp", (64, 16))]
    for name in names.split()
}


def is_faster_in_pytorch(name: str, matrices: torch.Tensor) -> bool:
    return guard_or_true(matrices.shape[-2] > MOST_ROWS[name][matrices.is_cuda])
