"""Sizes and collisions that take the GPU templates off their usual paths. The answers are the same on any device."""

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, OPERATOR_BOUND, agree, agree_at_sizes, not_on_cuda, together

WIDTHS = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]


def whole_numbers(*shape, dtype=torch.float32):
    return torch.randint(0, 100, shape).to(dtype)


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_large_copies(dtype):
    table = {
        "odd rows": lambda x, w: x + x[0],
        "transpose": lambda x, w: x.t().contiguous(),
        "whole tiles": lambda x, w: x[:2048, :1024].t().contiguous(),
        "taps first": lambda x, w: w.permute(0, 2, 3, 1).contiguous(),
    }
    agree(together(table), whole_numbers(4099, 1201, dtype=dtype), whole_numbers(5, 320, 3, 3, dtype=dtype), **EXACT)


def test_colliding_additions_of_every_dtype():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    dtypes += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    values = [torch.randint(-3, 4, (600,)).to(dtype) for dtype in dtypes]
    values[5] *= 2**31 + 5

    def add(index, *values):
        return [x[:7].index_put((index,), x, accumulate=True) for x in values]

    agree(add, torch.randint(0, 7, (600,)), *values, **EXACT)


@not_on_cuda("leaves the order of colliding writes open")
def test_last_of_colliding_writes_wins():
    table = {
        "rows": lambda x, index, values: x.index_copy(0, index[:, 0], values),
        "elements": lambda x, index, values: x.scatter(0, index, values),
    }
    agree(together(table), torch.randn(9, 5), torch.randint(0, 8, (900, 5)), torch.randn(900, 5), **EXACT)


@pytest.mark.parametrize("shape", [(3000, 1024), (3, 16384), (2, 70001), (40000, 6)], ids=str)
def test_many_or_long_rows(shape):
    table = {
        "layer_norm": lambda x: F.layer_norm(x, shape[1:], x[0], x[1]),
        "softmax": lambda x: x.softmax(1),
        "column sums": lambda x: x.sum(0),
        "row maxima": lambda x: x.floor().max(1),
    }
    agree(together(table), torch.randn(shape), within=OPERATOR_BOUND)


def test_half_precision_rows_that_start_with_an_outlier():
    x = torch.randn(33, 2048) + 50
    x[:, 0] = 3000
    x[1, 1] = torch.inf
    agree(lambda x: (F.layer_norm(x, x.shape[1:]), x[:, 1:].softmax(1)), x.half())


def test_one_long_scan():
    calls = [(whole_numbers(size) - 50,) for size in (300_001, 2, 5000)]
    agree_at_sizes(lambda x: (x.cumsum(0), x.long().cumsum(0)), calls, **EXACT)
