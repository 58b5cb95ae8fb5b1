"""Scatters that reduce, bags of embeddings, running extremes, and the operators of a mixture of experts."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    agree_on_threads,
    compiled,
    not_on_cuda,
    refuses,
    together,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("include_self", [False, True])
def test_scatter_reduce(dtype, include_self):
    x, source = torch.randint(-3, 4, (4, 6)).to(dtype), torch.randint(-3, 4, (5, 11)).to(dtype)
    if dtype.is_floating_point:
        source[0, 1], source[1, 2], x[2, 0] = math.nan, -math.inf, math.nan
    table = {
        kind: lambda x, index, source, kind=kind: x.scatter_reduce(1, index, source, kind, include_self=include_self)
        for kind in ("sum", "mean", "prod", "amax", "amin")
    }
    agree(together(table), x, torch.randint(5, (3, 9)), source)


def test_reducing_scatters_in_place_and_at_several_sizes():
    def fn(x, index, source):
        return x.index_reduce(0, index, source, "prod"), x.index_reduce_(0, index, source, "amin", include_self=False)

    agree_at_sizes(fn, [(torch.randn(4, 3), torch.randint(4, (n,)), torch.randn(n, 3)) for n in (5, 37)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_scatters_by_an_expanded_index(dtype):
    def by(kind, include_self):
        return lambda x, ids, source: x.scatter_reduce(
            0, ids[:, None].expand_as(source), source, kind, include_self=include_self
        )

    kinds = ["sum", "prod", "amax", "amin"] + ["mean"] * (dtype == torch.float32)
    table = {f"{kind} {own}": by(kind, own) for kind in kinds for own in (False, True)}
    x, source = torch.randint(-1, 3, (9, 21)).to(dtype), torch.randint(-1, 3, (30, 21)).to(dtype)
    agree(together(table), x, torch.randint(7, (30,)), source)


def test_an_index_that_arrives_expanded_is_still_checked():
    def fn(x, index):
        return x.gather(0, index), x.scatter_add(0, index, x)

    x, ids = torch.randn(5, 20), torch.tensor([[4], [0], [4]])
    refuses(fn, (x, ids.expand(3, 20)), (x, (ids + 1).expand(3, 20)))


@not_on_cuda("any of the writes to one place may stay")
def test_scatters_that_are_cut_into_tasks_keep_the_order_of_writes_to_one_place():
    table = {
        "along rows": lambda x, index: x.scatter(1, index, x),
        "along columns": lambda x, index: x.scatter_add(0, index, x),
        "whole rows": lambda x, index: x.index_add(0, index[:, 0], x),
        "dear values": lambda x, index: x.scatter_reduce(1, index, x.mul(0).exp() + x, "amin"),
    }
    agree_on_threads(together(table), (torch.randint(99, (70, 700)).float(), torch.randint(9, (70, 700))), (1, 3))


def test_flat_and_masked_indexing():
    table = {
        "take": lambda x, index, mask: x.t().take(index),
        "put": lambda x, index, mask: x.t().put(index, x[:2, :2], accumulate=True),
        "masked_scatter": lambda x, index, mask: x.masked_scatter(mask, x.t() * 2),
        "one_hot": lambda x, index, mask: F.one_hot(index.abs(), 12),
    }
    agree(together(table), torch.randn(3, 4), torch.tensor([[-1, 5], [5, 0]]), torch.tensor([1, 0, 1, 1]).bool())


@not_on_cuda("Dynamo cannot trace it")
def test_an_index_of_rank_zero():
    def fn(x, i):
        x[i] = x[:, i].sum()
        return x[i]

    run = compiled(fn)
    for i in (2, -1, 0):
        agree(fn, torch.randn(5, 4), torch.tensor(i), run=run)


def test_indices_and_counts_are_checked():
    x, index = torch.randn(6), torch.tensor([0, 5])
    refuses(lambda x, index: x.scatter_reduce(0, index, x, "amax"), (x, index), (x, index + 1))
    refuses(lambda index: F.one_hot(index, 6), (index,), (index - 1,))
    refuses(lambda x, mask: x.masked_scatter(mask, x[:2]), (x, torch.arange(6) < 2), (x, torch.arange(6) < 3))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    def fn(ids, table, offsets, weights):
        return (
            F.embedding_bag(ids, table, offsets[:-1], mode=mode, per_sample_weights=weights if mode == "sum" else None),
            F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True, padding_idx=3),
            F.embedding_bag(ids.view(2, 4), table, mode=mode),
        )

    ids, offsets = torch.tensor([1, 3, 3, 0, 6, 2, 2, 5]), torch.tensor([0, 1, 3, 3, 8])
    table = torch.randn(7, 5)
    # In the first row of a bag, in a later one, and in the padding.
    table[0, 0], table[2, 1], table[3, 2] = math.nan, math.nan, math.nan
    agree(fn, ids, table, offsets, torch.randn(8), within=OPERATOR_BOUND)


def test_bags_of_any_number_length_and_width():
    def fn(ids, table, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean", "max")]

    def bags(count, ids, width):
        offsets = torch.randint(ids + 1, (count,)).sort()[0].index_fill(0, torch.tensor(0), 0)
        return torch.randint(50, (ids,)), torch.randn(50, width), offsets

    agree_at_sizes(fn, [bags(300, 700, 70), bags(2, 900, 3), bags(40, 5, 130)], within=OPERATOR_BOUND)
    ids, table, offsets = bags(3, 9, 4)
    refuses(fn, (ids, table, offsets), (ids + 50, table, offsets))


def test_an_embedding_with_a_largest_norm_shrinks_its_rows():
    agree(lambda ids, table: F.embedding(ids, table, max_norm=2.0), torch.tensor([1, 4, 1, 0]), torch.randn(6, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool], ids=str)
def test_running_extremes_with_ties(dtype):
    x = torch.randint(-128, 128, (3, 150)).div(16, rounding_mode="floor").mul(16).to(dtype)
    if dtype.is_floating_point:
        x[0, 70], x[0, 90], x[1, :3] = math.nan, math.nan, -math.inf
    agree(lambda x: (*x.cummax(1), *x.cummin(1), *x.cummax(0)), x, **EXACT)


def test_logcumsumexp_far_from_zero():
    x = torch.randn(4, 37) * 300
    x[0, :3], x[1, 5], x[1, 9], x[2, 30] = -math.inf, math.inf, math.inf, math.nan
    agree(lambda x: (x.logcumsumexp(1), x.logcumsumexp(0)), x)


def test_histc():
    x = torch.cat([torch.randn(200), torch.tensor([-1.0, 2.0])])
    agree(lambda x: (x.histc(6, -1, 2), x.histc(7), (x * 0).histc(3), (x / 0).histc(4, 0, 1)), x, **EXACT)


@not_on_cuda("eager's kernel needs a recent GPU")
@pytest.mark.parametrize("counts", [(2, 0, 1, 3), (0, 0, 50, 0), (13, 1, 0, 29)], ids=str)
def test_grouped_matmul(counts):
    """Small whole numbers, so that bf16 is exact."""
    rows, matrices = torch.randint(-2, 3, (sum(counts), 16)), torch.randint(-2, 3, (4, 24, 16))
    ends = torch.tensor(counts).cumsum(0).int()
    agree(lambda a, b, ends: torch._grouped_mm(a, b.mT, ends), rows.bfloat16(), matrices.bfloat16(), ends, **EXACT)
