"""Operators with bodies: `cond`, `while_loop` and checkpointing."""

import pytest
import torch
from agreement import EXACT, OPERATOR_BOUND, agree, compiled, counting, needs_fusee
from torch.utils.checkpoint import checkpoint

pytestmark = needs_fusee


def test_only_the_taken_branch_runs():
    def fn(x, index):
        return torch.cond(index.max() < len(x), lambda: x[index] * 2, lambda: x[:2] - 1) + 1

    run, x = compiled(fn), torch.randn(5, 3)
    for index in ([1, 4], [1, 99], [0, -5]):
        agree(fn, x, torch.tensor(index), run=run, **EXACT)
    with pytest.raises(IndexError):
        run(x, torch.tensor([0, -6]))


def test_nested_branches_compile_once_for_all_sizes():
    def fn(x, weight):
        def inner(x):
            return torch.cond(x[0, 0] > 0, lambda x: (x @ weight, x.sum(0)), lambda x: (x.sin(), x[0] * len(x)), (x,))

        return torch.cond(x[0, 1] > 0, inner, lambda x: (-x, x.amax(0)), (x * 2,))

    run, weight = compiled(fn, dynamic=True), torch.randn(4, 4)
    for rows in (5, 19, 2):
        with counting() as grown:
            for signs in ([1, 1], [-1, 1], [1, -1]):
                x = torch.randn(rows, 4)
                x[0, :2] = torch.tensor(signs)
                agree(fn, x, weight, run=run, within=OPERATOR_BOUND)
        assert (grown["kernels_compiled"] > 0) == (rows == 5)
        assert grown["fallback_calls"] == 0


def test_branches_whose_results_differ_in_size():
    def fn(x):
        x.add_(1)
        chosen = torch.cond(x.sum().item() > 0, lambda: x[x > 2], lambda: x * 2)
        x.mul_(2)
        return chosen.exp(), chosen.sum()

    run = compiled(fn)
    for values in ([3.0, 0.0, 2.0], [-9.0, 1.0, 1.0], [0.0, 0.0, 0.0], [0.0, 4.0, 0.0]):
        agree(fn, torch.tensor(values), run=run)


def test_a_predicate_on_sizes():
    def fn(x):
        return torch.cond(x.shape[0] > 4, torch.cos, torch.sin, (x,))

    run = compiled(fn, dynamic=True)
    for size in (3, 9, 4):
        agree(fn, torch.randn(size), run=run)


def test_a_loop_of_any_length():
    def fn(x):
        steps, halved = torch.while_loop(lambda n, y: y.max() > 1, lambda n, y: (n + 1, y / 2), (x.new_zeros(()), x))
        return steps, halved + torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + i), (0, halved))[1]

    run = compiled(fn)
    agree(fn, torch.tensor([9.0, 1.0]), run=run, **EXACT)
    with counting() as grown:
        for largest in (0.5, 2.0, 1e9):
            agree(fn, torch.tensor([largest, 0.25]), run=run, **EXACT)
    assert grown["kernels_compiled"] == 0


def test_checkpointing_is_a_plain_call():
    layer = torch.nn.Linear(5, 5)
    agree(lambda x: checkpoint(layer, x.relu(), use_reentrant=False) + x, torch.randn(3, 5), within=OPERATOR_BOUND)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            x = x * 2
        with torch.autocast(x.device.type, enabled=False):
            x = x - 1
        return torch.cond(x.sum() > 0, self.layer, torch.tanh, (x,))


def test_an_exported_module():
    model = torch.export.export(Gated(), (torch.randn(3, 4),)).module()
    run = compiled(model)
    for shift in (9, -9):
        agree(model, torch.randn(3, 4) + shift, run=run, within=OPERATOR_BOUND)


def test_branches_that_need_gradients_run_in_pytorch():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.exp, torch.sin, (x,))

    torch._dynamo.reset()
    x = torch.ones(3, requires_grad=True)
    with pytest.warns(UserWarning, match="gradients"):
        torch.compile(fn, backend="fusee", fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().exp())
