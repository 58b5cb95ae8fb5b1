"""Bad data raises as in eager, the message says where, and the next call works."""

import re

import pytest
import torch
import torch.nn.functional as F
from agreement import BACKEND, compiled, needs_fusee, refuses

# One line each, since the message must name it. `x` is [6, 8], and `i` holds 3 indices.
INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x) + 1,
    "index": lambda x, i: x[i].sum(1),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "scatter": lambda x, i: x.scatter(0, i[None], x),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
}
DIVISIONS = {
    "floor_divide": lambda a, b: torch.floor_divide(a, b),
    "remainder": lambda a, b: a % b,
    "fmod": lambda a, b: torch.fmod(a, b),
    "div": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
}


def assert_names(message, operator, line):
    if BACKEND == "fusee":
        assert operator in message
        assert re.search(rf"test_errors\.py\D{{1,10}}{line}\b", message), message


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range(name):
    fn, x, good = INDEXING[name], torch.randn(6, 8), torch.tensor([5, 0, 2])
    message = refuses(fn, (x, good), (x, torch.tensor([5, 0, 6])), IndexError)
    assert_names(message, name, fn.__code__.co_firstlineno)


@pytest.mark.parametrize("bad", [-7, 2**32 + 1, -(2**63), 2**63 - 1])
def test_a_far_index_does_not_wrap_into_range(bad):
    x = torch.randn(6, 8)
    refuses(INDEXING["index"], (x, torch.tensor([5, -6, 2])), (x, torch.tensor([5, bad, 2])), IndexError)


@pytest.mark.parametrize("name", ["index_select", "gather", "scatter"])
def test_a_negative_index_where_eager_takes_none(name):
    x = torch.randn(6, 8)
    refuses(INDEXING[name], (x, torch.tensor([5, 0, 2])), (x, torch.tensor([5, -1, 2])), IndexError)


def test_one_bad_index_among_many_tasks(instruction_set):
    def fn(table, i):
        return F.layer_norm(F.embedding(i, table), (8,)) * 2

    table, good = torch.randn(6, 8), torch.randint(6, (100_003,))
    refuses(fn, (table, good), (table, good.index_fill(0, torch.tensor(100_002), 10**12)), IndexError)


def test_a_refused_write_stays_inside_its_target():
    def fn(target, i):
        target[i] = 1.0

    buffer = torch.zeros(30)
    with pytest.raises(IndexError):
        compiled(fn)(buffer[10:20], torch.tensor([10, -11]))
    assert not buffer[:10].any() and not buffer[20:].any()


def test_the_message_names_the_line_that_failed():
    def fn(x, i, j):
        first = x[i]
        second = x[j]
        return first + second

    x, good, bad = torch.randn(6, 8), torch.tensor([1, 2]), torch.tensor([1, 9])
    for offset, indices in enumerate([(bad, good), (good, bad)], 1):
        message = refuses(fn, (x, good, good + 1), (x, *indices), IndexError)
        assert_names(message, "index", fn.__code__.co_firstlineno + offset)


@pytest.mark.parametrize("name", DIVISIONS)
def test_integer_division_by_zero(name):
    fn, a, good = DIVISIONS[name], torch.arange(-18, 19), torch.arange(1, 38)
    message = refuses(fn, (a, good), (a, 37 - good), RuntimeError)
    assert_names(message, name, fn.__code__.co_firstlineno)


@needs_fusee
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_the_one_quotient_that_overflows_wraps(dtype):
    # The processor traps on this division, in some of eager's kernels too, so eager cannot be asked.
    lowest = torch.full((19,), torch.iinfo(dtype).min, dtype=dtype)
    quotient, remainder = compiled(lambda a, b: (a // b, a % b))(lowest, torch.full_like(lowest, -1))
    assert torch.equal(quotient, lowest) and not remainder.any()


@needs_fusee
def test_a_missing_operator_names_the_line():
    def fn(x):
        return torch.linalg.pinv(x)

    with pytest.raises(RuntimeError) as raised:
        compiled(fn)(torch.randn(3, 3))
    assert_names(str(raised.value), "linalg_pinv", fn.__code__.co_firstlineno + 1)
