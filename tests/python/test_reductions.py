"""Reductions, scans and softmax, along every kind of dimension and at awkward sizes."""

import math

import pytest
import torch
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, cpu_only, growth, launches, needs_fusee, together


def along(dim):
    """One reduction for each way of combining elements."""
    return together(
        {
            "sum": lambda x: x.sum(dim),
            "amax": lambda x: x.amax(dim, keepdim=True),
            "argmin": lambda x: x.argmin(dim),
            "var": lambda x: x.var(dim, correction=0),
        }
    )


def offset(*shape):
    """Random values whose sums do not cancel."""
    return torch.randn(shape) + 1


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_every_reduction(dim):
    table = {
        "sum": lambda x: (x.sum(dim), x.sum(dim, keepdim=True, dtype=torch.float64)),
        "mean": lambda x: x.mean(dim),
        "prod": lambda x: (1 + x / 10).prod(dim),
        "extremes": lambda x: (x.amax(dim), x.amin(dim)),
        "with_indices": lambda x: (*x.max(dim), *x.min(dim, keepdim=True)),
        "positions": lambda x: (x.argmax(dim), x.argmin(dim, keepdim=True)),
        "logical": lambda x: ((x > 2.5).any(dim), (x > -0.5).all(dim)),
        "spread": lambda x: (x.var(dim), x.std(dim, correction=0)),
        "norms": lambda x: [torch.linalg.vector_norm(x, order, dim) for order in (1, 2, 3, math.inf)],
        "cumsum": lambda x: x.cumsum(dim),
        "softmax": lambda x: (x.softmax(dim), x.log_softmax(dim)),
    }
    agree(together(table), offset(5, 17, 49), within=OPERATOR_BOUND)


def test_whole_tensors_and_several_dimensions():
    table = {
        "whole": lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.var(), torch.linalg.vector_norm(x)),
        "positions": lambda x: (x.argmax(), x.argmin()),
        "logical": lambda x: ((x > 3).any(), (x > -1).all()),
        "several": lambda x: (x.sum((0, 2)), x.mean((-1, -2), keepdim=True), x.amax((0, 3)), x.std((1, 3))),
        "rank_zero": lambda x: (x[0, 0, 0, 0].sum(), x[0, 0, 0, 1].argmax(), x[0, 0, 0, 2].softmax(0)),
    }
    agree(together(table), offset(3, 7, 5, 20).permute(0, 3, 1, 2)[:, 1:], within=OPERATOR_BOUND)


@pytest.mark.parametrize("shape", [(1, 2100), (2, 1), (7, 17), (197, 49), (300, 515)], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_awkward_sizes(shape, dim, instruction_set):
    agree(along(dim), offset(*shape), within=OPERATOR_BOUND)


@pytest.mark.parametrize("dim", [0, 1])
def test_dynamic_sizes(dim, instruction_set):
    def fn(x):
        return along(dim)(x) | {"mean": x.mean(dim), "softmax": x.softmax(dim), "cumsum": x.cumsum(dim)}

    shapes = [(5, 7), (2, 2100), (17, 16), (49, 2), (197, 65), (300, 515)]
    agree_at_sizes(fn, [(offset(*shape),) for shape in shapes], within=OPERATOR_BOUND)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[1::2, 3::3], lambda x: x[:, :1].expand(-1, 33)],
    ids=["transposed", "sliced", "expanded"],
)
def test_strided_operands(view):
    agree(
        lambda x: (x.sum(0), x.sum(1), x.argmax(1), x.softmax(1), x.cumsum(0)),
        view(offset(49, 70)),
        within=OPERATOR_BOUND,
    )


@pytest.mark.parametrize(("shape", "dim"), [((1_000_003,), 0), ((3, 200_001), 1), ((200_001, 3), 0)], ids=str)
def test_long_reductions(shape, dim, instruction_set):
    agree(along(dim), offset(*shape), within=OPERATOR_BOUND)


@needs_fusee
@cpu_only
def test_pooling_over_the_pixels_of_a_channels_last_image_takes_bands():
    def splits(fn, *args):
        return growth(fn, *args, within=OPERATOR_BOUND)["rewrites.split_reductions"]

    image = offset(2, 37, 41, 96).permute(0, 3, 1, 2)
    assert splits(lambda x: (x.mean((2, 3)), x.amax((2, 3))), image) == 2
    assert splits(lambda x: x.mean((2, 3)), image.contiguous()) == 0
    # The bands' results would outnumber the operands' elements.
    assert splits(lambda a, b: (a[:, :, None] - b[:, None]).abs().sum(0), offset(300, 64), offset(300, 64)) == 0


def test_a_long_dynamic_sum_does_not_drift():
    calls = [(torch.full((n,), 0.1),) for n in (100, 4_000_001, 3)]
    agree_at_sizes(lambda x: (x.sum(), x.mean()), calls, within=OPERATOR_BOUND)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integers_sum_in_64_bits(dtype):
    def fn(x):
        return x.sum(1), x.cumsum(1), x[:, :2].prod(1), x.amax(0), x.amin(1), x.any(0), x.all(1)

    agree(fn, torch.randint(-(2**30), 2**30, (5, 300)).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrow_floats_sum_in_float32(dtype):
    agree(lambda x: (x.sum(1), x.mean(1), x.var(1), x.amax(1), x.softmax(1)), torch.rand(3, 5000).to(dtype))


@pytest.mark.parametrize("dim", [0, 1])
def test_nan_infinities_and_ties(dim, instruction_set):
    x = torch.randint(3, (7, 70)).float()
    x[0, 69] = x[1, 20] = x[1, 37] = math.nan
    x[2] = -math.inf
    x[3, 33] = x[3, 50] = math.inf
    x[4] = -1 - x[4]

    def fn(x):
        return x.sum(dim), x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim), *x.max(dim)

    agree(fn, x if dim == 1 else x.t().contiguous(), **EXACT)


def test_the_first_of_equal_maxima_wins_across_tasks():
    x = torch.zeros(600_000)
    x[[123_457, 300_000, 599_999]] = 1
    agree(lambda x: (x.argmax(), x.argmin()), x)


def test_softmax_at_extremes(instruction_set):
    x = torch.randn(6, 37)
    x[0] *= 1000
    x[1] -= 10_000
    x[2, 1:] = x[3] = -math.inf
    x[4, 36] = math.nan
    x[5, :20] = torch.finfo().min
    agree(lambda x: (x.softmax(1), x.log_softmax(1)), x)


def test_variance_far_from_zero():
    agree(lambda x: (x.var(1), x.std()), 1000 + torch.randn(5, 300), within=1e-4)


def test_empty_tensors():
    def fn(x):
        return x.sum(1), x.prod(1), x.mean(1), x.sum(), x.any(1), x.all(1), x.amax(0), x.softmax(1), x.cumsum(1)

    agree(fn, torch.empty(3, 0))


@needs_fusee
def test_elementwise_work_fuses_into_a_reduction():
    assert launches(lambda a, b: (a * b).tanh().sum(1), offset(49, 70), offset(49, 70), within=OPERATOR_BOUND) == 1
