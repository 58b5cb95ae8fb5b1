"""sort, argsort and topk."""

import math

import pytest
import torch
from agreement import DEVICE, EXACT, agree, agree_at_sizes, together

# Eager on CUDA may sort by the bits, where a NaN's sign counts.
SPECIALS = [math.nan, math.nan if DEVICE == "cuda" else -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40]


def stable(dim, descending=False):
    return lambda x: torch.sort(x, stable=True, dim=dim, descending=descending)


def with_ties(*shape, dtype=torch.float32):
    x = torch.randint(-20, 20, shape).to(dtype)
    if dtype.is_floating_point:
        x = torch.where(torch.rand(shape) < 0.2, torch.tensor(SPECIALS).to(dtype)[torch.randint(8, shape)], x)
    return x


def distinct(*shape):
    return torch.randperm(math.prod(shape)).view(shape).float() - 100


def test_equal_elements_keep_their_order_and_nan_is_greatest():
    table = {f"{dim} {descending}": stable(dim, descending) for dim in (0, -1) for descending in (False, True)}
    agree(together(table), with_ties(7, 300), **EXACT)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_dtypes(dtype):
    x = with_ties(3, 50, dtype=dtype)
    if dtype == torch.int64:
        x[:, :4] = torch.tensor([2**63 - 1, -(2**63), 2**63 - 1, -(2**63)])
    agree(stable(1, descending=True), x, **EXACT)


def test_spellings_and_neighbours():
    table = {
        "sort": lambda x: x.sort(),
        "argsort": lambda x: x.argsort(1, descending=True),
        "stable argsort": lambda x: torch.argsort(x.floor_divide(9), stable=True, dim=0) * 2 + 1,
        "strided": lambda x: (-x).permute(2, 0, 1)[::2].sort(1),
    }
    agree(together(table), distinct(4, 5, 6), **EXACT)


def test_nothing_to_sort():
    table = {
        "scalar": lambda x: x[0, 0].sort(),
        "one": lambda x: x[:, :1].sort(),
        "empty rows": lambda x: x[:, :0].sort(),
        "no rows": lambda x: x[:0].sort(),
        "top of scalar": lambda x: x[0, 0].topk(1),
        "top none": lambda x: x.topk(0),
    }
    agree(together(table), distinct(3, 4), **EXACT)


def test_one_program_sorts_any_length():
    agree_at_sizes(stable(1), [(with_ties(*shape),) for shape in [(3, 20), (2, 2), (5, 257), (2, 20_000)]], **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("size", [1031, 17_001])
def test_long_rows_whose_keys_differ_in_few_or_in_all_digits(dtype, size, instruction_set):
    if dtype.is_floating_point:
        wide = torch.randn(size, dtype=dtype) * 10 ** torch.randint(-30, 30, (size,)).to(dtype)
    else:
        wide = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (size,), dtype=dtype)
    rows = [wide, with_ties(size, dtype=dtype), torch.full([size], 7), torch.randint(-3, 3, (size,)) << 16]
    agree(stable(1, descending=True), torch.stack([row.to(dtype) for row in rows]), **EXACT)


def test_topk_of_rows_that_mislead_its_bound(instruction_set):
    """Sorted rows, rows with the best in one residue class or in the tail, and rows of one value."""
    size, places = 1003, torch.arange(1003.0)
    rows = [places, -places, places + (places % 32 == 5) * 5000, distinct(size), torch.zeros(size)]
    table = {f"{k}": lambda x, k=k: (x.topk(k)[0], x[:4].topk(k, largest=False)[1]) for k in (1, 16, 200, 600)}
    agree(together(table), torch.stack(rows), **EXACT)


def test_topk():
    table = {
        "few of many": lambda x: x.topk(5),
        "smallest": lambda x: x.topk(3, largest=False),
        "all": lambda x: x.topk(3, dim=0),
        "integers": lambda x: x.int().t().topk(4, dim=0, largest=False),
    }
    x = distinct(3, 203)
    x[0, -1], x[1, 8:13] = 1000, torch.arange(2000, 2005)
    agree(together(table), x, **EXACT)


def test_topk_among_ties_and_nan_names_each_element_once():
    def top(x, largest):
        values, indices = x.topk(6, largest=largest)
        return values, x.gather(1, indices), (indices[:, :, None] == indices[:, None]).sum()

    x = with_ties(4, 130)
    x[0], x[0, 100:120:4] = math.nan, math.inf
    agree(lambda x: (top(x, True), top(x, False)), x, **EXACT)


def test_topk_of_a_symbolic_count():
    agree_at_sizes(
        lambda x: x.topk(x.shape[0]), [(distinct(*shape),) for shape in [(3, 20), (7, 300), (90, 2000)]], **EXACT
    )
