"""`fusee.compile` itself takes numbers and sizes from data, control flow and `vmap`, but no Python branch on data."""

import copy

import pytest
import torch
from agreement import MODEL_BOUND, agree, counting, needs_fusee, not_in_2_11, traced
from torch import nn
from torch._higher_order_ops import scan

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
LAYER = nn.Linear(6, 6)


def at_an_offset(x):
    start = (x[:, 0] > 0).sum().item()
    torch._check(start >= 0)
    return torch.cat([x, x]).narrow(0, start, x.shape[0]), start


def assigned_by_mask(x):
    y = x.clone()
    y[y > 0] = 0
    y[x[:, 0] > 0] *= 2
    return y


def nested(x):
    def shrink(y):
        return torch.while_loop(lambda z: z.abs().max() > 0.5, lambda z: (z / 2,), (y,))[0]

    return torch.cond(x.sum() > 0, lambda y: {"y": shrink(y + 0)}, lambda y: {"y": LAYER(y)}, (x,))


def a_counter_that_starts_as_a_constant(x):
    return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + i.item()), (torch.tensor(0), x))


def a_matrix_times_a_vector_in_a_body(x):
    return torch.cond(x.sum() > 0, lambda: x @ x[0], lambda: x[:, 0] + 1)


TAKEN = {
    "a constant counter": a_counter_that_starts_as_a_constant,
    "a vector in a body": a_matrix_times_a_vector_in_a_body,
    "a float": lambda x: (x / x.abs().max().item(), x.sum().item() * 2),
    "an offset": at_an_offset,
    "a slice": lambda x: x[: (x[:, 0] > 0).sum().item()] * 2,
    "a list": lambda x: x * sum((x[0, :2] > 0).long().tolist()),
    "a mask": lambda x: (x[x > 0] * 2, LAYER(x[x[:, 0] > 0]).softmax(1), x[x > 0].shape[0]),
    "batch norm of a selection": lambda x: nn.functional.batch_norm(x[x[:, 0] > 0], x[0], x[1].abs() + 1),
    "an assignment by a mask": assigned_by_mask,
    "nonzero": lambda x: ((x > 0).nonzero(), torch.where(x > 0)),
    "unique": lambda x: torch.unique(x.round(), return_inverse=True, return_counts=True),
    "cond": lambda x: torch.cond(x.sum() > 0, LAYER, torch.cos, (x,)),
    "nested bodies": nested,
    "a counted loop": lambda x: torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin() + x), (0, x)),
    "scan": lambda x: scan(lambda h, row: ((h + LAYER(row)).tanh(), h * 2), x[0] * 0, x, reverse=True),
    "vmap": lambda x: torch.vmap(lambda row, other: LAYER(row) @ other, in_dims=(0, None))(x, x[0]),
}


@pytest.mark.parametrize("name", TAKEN)
def test_one_trace_serves_all_data(name):
    run = traced(TAKEN[name])
    with counting() as grown:
        for rows, shift in ((5, 0), (4, 9), (7, -9), (5, 0.5)):
            agree(TAKEN[name], torch.randn(rows, 6) + shift, run=run, within=MODEL_BOUND)
    assert grown["witness_calls"] == grown["fallback_calls"] == 0
    assert grown["graphs"] == 1


def test_the_branch_that_is_not_taken_has_no_effect_on_the_first_call():
    common, rare = nn.Embedding(10, 4), nn.Embedding(100, 4)

    def fn(ids):
        return torch.cond(ids.max() < 10, lambda i: common(i) + torch.rand(4), rare, (ids,))

    run, state = traced(fn), torch.get_rng_state()
    assert torch.equal(run(torch.tensor([1, 50])), rare(torch.tensor([1, 50])))
    assert torch.equal(state, torch.get_rng_state())


def test_what_the_other_branch_reads_is_watched():
    settings = {"gain": 2}
    fn = lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: y * settings["gain"], (x,))
    run = traced(fn)
    run(torch.ones(3))
    settings["gain"] = 3
    assert run(-torch.ones(3)).tolist() == [-3] * 3


def test_a_write_reaches_the_base_where_a_size_of_one_makes_a_view():
    def fn(x):
        y = x * 1
        y.t().reshape(-1).add_(1)
        return y

    run = traced(fn)
    for rows in (4, 1, 3):
        agree(fn, torch.randn(rows, 3), run=run, within=MODEL_BOUND)


def test_a_stored_vmap_is_watched():
    model = nn.Module()
    model.mapped, x = torch.vmap(torch.sum), torch.randn(4, 4)
    run = traced(lambda x: model.mapped(x))
    for model.mapped in (torch.vmap(torch.sum), torch.vmap(torch.sum, 1), torch.vmap(torch.prod, 1)):
        torch.testing.assert_close(run(x), model.mapped(x))


def test_a_warm_up_ends_a_loop_without_its_data():
    fn = TAKEN["nested bodies"]
    run = traced(fn)
    fusee.warm_up(run, torch.randn(3, 6))
    agree(fn, torch.rand(4, 6) * 9, run=run, within=MODEL_BOUND)


@not_in_2_11("a number from data cannot be an index")
def test_a_cache_at_a_position_in_a_tensor():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Buffer(torch.zeros(16, 4))

        def forward(self, x, position):
            start = position.item()
            self.rows[start : start + x.shape[0]] = x
            return self.rows.sum(0)

    model = Cache()
    twin, run = copy.deepcopy(model), traced(model)
    for position in (0, 2, 9, -5):
        agree(twin, torch.randn(2, 4), torch.tensor(position), run=run, within=MODEL_BOUND)


def caught(x):
    try:
        return x * (2 if x.sum().item() > 0 else 3)
    except RuntimeError:
        return x


REFUSED = {
    "if on a tensor": lambda x: x + 1 if x.sum() > 0 else x,
    "if on a number": lambda x: x + 1 if x.sum().item() > 0 else x,
    "if on a size": lambda x: x + 1 if x[x > 0].numel() else x,
    "a flag's identity": lambda x: x + 1 if (x.sum() > 0).item() is True else x,
    "flags in a list": lambda x: x + 1 if (x > 0).tolist()[0] is True else x,
    "a comparison's identity": lambda x: x + 1 if (x.sum().item() > 0) is True else x,
    "a number's type": lambda x: x + 1 if type(x.sum().item()) is not float else x,
    "a range": lambda x: sum((x for _ in range((x > 0).sum().item())), x),
    "a key": lambda x: x * {0: 1}.get((x > 0).sum().item(), 2),
    "text": lambda x: x * len(f"{x.sum().item()}"),
    "a caught error": caught,
    "gradients": lambda x: torch.vmap(torch.func.grad(torch.sin))(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_python_that_depends_on_data_is_refused(name):
    with pytest.raises(RuntimeError, match="cannot trace this call once for all"):
        traced(REFUSED[name])(-torch.ones(3))
