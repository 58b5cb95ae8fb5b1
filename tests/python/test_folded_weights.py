"""Under `freeze`, work on weights alone is done once."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fusee

pytestmark = [needs_fusee, cpu_only, pytest.mark.usefixtures("no_grad")]


class Layer(nn.Module):
    def __init__(self, fn, **sizes):
        super().__init__()
        self.fn = fn
        for name, size in sizes.items():
            setattr(self, name, nn.Parameter(torch.randn(size)))

    def forward(self, x):
        return self.fn(self, x)


def frozen(model, x, **options):
    """The counters of a first call, and the kernels of a second."""
    run = compiled(model, options={"freeze": True, **options})
    with counting() as counted:
        agree(model, x, run=run, within=OPERATOR_BOUND)
    with counting() as again:
        run(x)
    return counted, again["kernel_launches"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layer(lambda m, x: x @ torch.cat([m.a.t(), m.b]), a=(70, 16), b=(48, 70)),
        lambda: Layer(lambda m, x: x @ (m.w + m.up @ m.down).t(), w=(70, 64), up=(70, 4), down=(4, 64)),
        lambda: weight_norm(nn.Linear(64, 70)),
    ],
    ids=["cat", "low rank", "weight_norm"],
)
def test_what_a_matrix_is_made_of_is_packed_with_it(make):
    counted, kernels = frozen(make(), torch.randn(5, 64))
    assert (counted["rewrites.freeze_weights"], kernels) == (1, 1)


def test_stacked_experts_are_stacked_once():
    model = Layer(lambda m, x: x @ torch.stack([m.a, m.b, m.c]), a=(64, 20), b=(64, 20), c=(64, 20))
    counted, kernels = frozen(model, torch.randn(3, 9, 64))
    assert (counted["rewrites.fold_weights"], kernels) == (1, 1)


def test_batch_norm_follows_its_statistics():
    model, x = nn.BatchNorm1d(8).eval(), torch.randn(5, 8)
    counted, kernels = frozen(model, x)
    assert (counted["rewrites.fold_weights"], kernels) == (2, 1)
    run = compiled(model, options={"freeze": True})
    for _ in range(2):
        model.running_var.add_(1)
        agree(model, x, run=run, within=OPERATOR_BOUND)


def test_a_value_much_larger_than_its_weights_is_not_kept():
    counted, _ = frozen(Layer(lambda m, x: x + m.a * m.b, a=(300, 1), b=(1, 300)), torch.randn(300, 300))
    assert counted["rewrites.fold_weights"] == 0


def test_keep_exact_of_one_part_keeps_the_whole():
    model = Layer(lambda m, x: x @ torch.cat([m.a, m.b]), a=(32, 70), b=(32, 70))
    assert frozen(model, torch.randn(5, 64), quantize="int4", keep_exact=["b"])[0]["rewrites.freeze_weights"] == 1


def test_a_buffer_with_a_learned_gain_stays_exact():
    model = Layer(lambda m, x: x @ (m.filters * m.gain), gain=(70,))
    model.filters = nn.Buffer(torch.randn(64, 70))
    assert frozen(model, torch.randn(5, 64), quantize="int4")[0]["rewrites.freeze_weights"] == 1


def test_a_transposed_convolution_takes_other_sizes_after_its_weights_are_released():
    model = nn.ConvTranspose2d(16, 16, 4, 2, 1)
    calls = [torch.randn(1, 16, side, side) for side in (32, 33, 5)]
    expected = [model(x) for x in calls]
    run = fusee.compile(model, freeze=True, fallback=False)
    run(calls[0])
    assert fusee.release_weights(run) >= model.weight.nbytes
    for x, answer in zip(calls, expected, strict=True):
        torch.testing.assert_close(run(x), answer)
