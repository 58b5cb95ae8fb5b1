"""A trace's symbolic sizes come from fake kernels that run on primes."""

import pytest
import torch
from agreement import MODEL_BOUND, agree, counting, needs_fusee, traced

from fusee._aten import fake_results

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]


def test_a_transformers_layer_runs_no_symbolic_kernel(monkeypatch):
    linear, run_kernel, symbolic = torch.nn.Linear(16, 48), fake_results._run_kernel, []

    def noting(op, kernel, args, kwargs):
        symbolic.extend(op for x in args if isinstance(x, torch.Tensor) and x._has_symbolic_sizes_strides)
        return run_kernel(op, kernel, args, kwargs)

    def fn(x, mask):
        heads = linear(x).view(*x.shape[:2], 6, 8).transpose(1, 2)
        y = torch.nn.functional.scaled_dot_product_attention(heads[:, :2], heads[:, 2:4], heads[:, 4:], mask)
        return y, torch.layer_norm(y.transpose(1, 2).flatten(2) + x, [16])

    monkeypatch.setattr(fake_results, "_run_kernel", noting)
    run = traced(fn, {"x": [0, 1], "mask": [0, 3]})
    with counting() as grown:
        for batch, length in ((2, 5), (1, 9), (3, 1)):
            agree(fn, torch.randn(batch, length, 16), torch.randn(batch, 1, 1, length), run=run, within=MODEL_BOUND)
    assert not symbolic and grown["graphs"] == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, :1].expand(-1, 10007) + 1,
        lambda x: torch.cat([x.repeat(1, 1000), x[:, :7]], 1) * 2,
        lambda x: x.repeat(1, 1001)[:, -3:].unsqueeze(0),
    ],
)
def test_a_fixed_size_is_not_mistaken_for_a_prime(fn):
    run = traced(fn)
    for rows in (3, 5):
        agree(fn, torch.randn(rows, 10), run=run, within=MODEL_BOUND)
