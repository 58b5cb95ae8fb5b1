"""Max, average and adaptive pooling."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, together

MAXIMA = {
    "halving": lambda x: F.max_pool2d(x, 2),
    "padded": lambda x: F.max_pool2d(x, 3, 2, 1),
    "ceil": lambda x: F.max_pool2d(x, (3, 2), (2, 3), (1, 0), ceil_mode=True),
    "dilated": lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2),
}
AVERAGES = {
    "halving": lambda x: F.avg_pool2d(x, 2),
    "padded": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "padding_not_counted": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "ceil": lambda x: F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
    "divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
}
ADAPTIVE = {
    "global": lambda x: F.adaptive_avg_pool2d(x, 1),
    "uneven": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "growing": lambda x: F.adaptive_avg_pool2d(x, (None, 51)),
}
INPUTS = {
    "contiguous": lambda: torch.randn(2, 5, 18, 49),
    "channels_last": lambda: torch.randn(2, 7, 9, 17).permute(0, 3, 1, 2),
    "sliced_unbatched": lambda: torch.randn(4, 15, 20)[1:, ::2, 3:],
}


@pytest.mark.parametrize("x", INPUTS)
def test_maxima(x, instruction_set):
    # All negative, so that padding read as zero would win.
    agree(together(MAXIMA), INPUTS[x]().sub_(10), **EXACT)


@pytest.mark.parametrize("x", INPUTS)
def test_averages(x, instruction_set):
    agree(together(AVERAGES | ADAPTIVE), INPUTS[x](), within=OPERATOR_BOUND)


def test_maxima_keep_nan_and_infinities(instruction_set):
    x = torch.randn(1, 3, 9, 37)
    x[0, 0, 4, 20], x[0, 1], x[0, 2, 8, 36] = math.nan, -math.inf, math.inf
    agree(together(MAXIMA), x, **EXACT)


def test_indices_name_the_first_maximum():
    agree(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), torch.randint(3, (2, 3, 9, 17)).float(), **EXACT)


def test_an_empty_batch():
    agree(lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1)), torch.empty(0, 3, 4, 4))


def test_dynamic_sizes(instruction_set):
    def fn(x):
        return MAXIMA["padded"](x), AVERAGES["padding_not_counted"](x), ADAPTIVE["global"](x), ADAPTIVE["uneven"](x)

    calls = [(torch.randn(shape),) for shape in [(2, 3, 17, 7), (5, 2, 8, 49), (3, 17, 56, 56)]]
    agree_at_sizes(fn, calls, within=OPERATOR_BOUND)
