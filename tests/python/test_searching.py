"""searchsorted and isin; median, kthvalue and mode."""

import math

import torch
from agreement import EXACT, agree, agree_at_sizes, not_on_cuda, refuses, together


def with_ties(*shape, nan=0.0):
    return torch.randint(-5, 5, shape).float().masked_fill(torch.rand(shape) < nan, math.nan)


def test_searches_among_ties_and_nan():
    table = {
        "left": lambda rows, x: torch.searchsorted(rows, x),
        "right": lambda rows, x: torch.searchsorted(rows, x, side="right", out_int32=True),
        "number": lambda rows, x: torch.searchsorted(rows[0], 2),
        "buckets": lambda rows, x: torch.bucketize(x, torch.arange(-3, 4), right=True),
        "no buckets": lambda rows, x: torch.bucketize(x, rows[0, :0]),
        "in few": lambda rows, x: torch.isin(x, rows[0, -9:]),
        "in many": lambda rows, x: torch.isin(x, rows * 2, invert=True),
        "in none": lambda rows, x: torch.isin(x, rows[:0]),
    }
    agree(together(table), with_ties(3, 16, nan=0.3).sort().values, with_ties(3, 40, nan=0.1), **EXACT)


def test_a_sorter_is_checked():
    rows, x = torch.randn(9), torch.randn(5)
    search = lambda rows, x, sorter: torch.searchsorted(rows, x, sorter=sorter)
    refuses(search, (rows, x, rows.argsort()), (rows, x, rows.argsort() + 1))


@not_on_cuda("there eager chooses other positions among ties")
def test_ranks_among_ties_and_nan():
    x = torch.cat([with_ties(4, 12), with_ties(4, 12, nan=0.3), with_ties(1, 12, nan=1)])
    table = {
        "median": lambda x: (x.median(1), x.median(0, keepdim=True), x.median(), x[:4].median(), x[:0].median()),
        "nanmedian": lambda x: (x[:-1].nanmedian(1), x.nanmedian(1).values, x.nanmedian()),
        "kthvalue": lambda x: (x.kthvalue(3).values, x.kthvalue(9, 0).values),
        "mode": lambda x: (x[:4].mode(), (x[:4] > 0).mode(0), x[0, 0].mode()),
    }
    agree(together(table), x, **EXACT)


def test_one_compile_serves_all_lengths():
    def fn(rows, x):
        mode = None if x.is_cuda else x.mode().values  # Among equally common values, eager on CUDA picks any.
        return torch.searchsorted(rows, x), torch.isin(x, rows), x.median(), mode, x.kthvalue(2).values

    calls = [(with_ties(length).sort().values, with_ties(3, count)) for length, count in [(5, 7), (64, 4), (9000, 33)]]
    agree_at_sizes(fn, calls, **EXACT)
