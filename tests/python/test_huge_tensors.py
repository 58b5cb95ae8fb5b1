"""Tensors of more than 2^31 elements, where an offset or a count in 32 bits would wrap."""

import pytest
import torch
from agreement import EXACT, agree, compiled, cpu_only

pytestmark = [pytest.mark.slow, cpu_only]
ROWS, COLUMNS = 2**16 + 3, 2**15


@pytest.fixture
def marked():
    """Zeros, but for a few elements on both sides of 2^31."""
    x = torch.zeros(ROWS, COLUMNS, dtype=torch.uint8)
    x[5, 7], x[-3, 0], x[-1, -2] = 3, 4, 9
    return x


@pytest.mark.parametrize("dynamic", [False, True])
def test_reading(marked, dynamic):
    def fn(x, rows):
        flat = x.view(-1)
        return flat.argmax(), x.amax(0), x.amax(1), x[rows] + 1, x.t()[-2] + 1, flat[rows * COLUMNS], flat[-9:] * 2

    rows = torch.tensor([5, ROWS - 3, -1])
    torch.testing.assert_close(compiled(fn, dynamic=dynamic)(marked, rows), fn(marked, rows), **EXACT)


@pytest.mark.parametrize("turns", [False, True])
def test_a_result(marked, turns):
    result = compiled(lambda x: (x.t().contiguous() if turns else x) + 1)(marked)
    result = result.t() if turns else result
    assert (result[5, 7], result[-3, 0], result[-1, -2], result[-1, -1], result.min()) == (4, 5, 10, 1, 1)


def test_writing(marked):
    def fn(x, rows):
        x.add_(1)
        x[rows, 1] = 7
        x[-2].mul_(5)

    compiled(fn)(marked, torch.tensor([ROWS - 1]))
    assert marked[-3:, :2].tolist() == [[5, 1], [5, 5], [1, 7]]
    assert (marked[-1, -2], marked.min()) == (10, 1)


def test_counting_an_expanded_view():
    def fn(row):
        spread = row.expand(ROWS, COLUMNS)
        return spread.sum(), spread.float().mean(), (spread > 0).sum()

    total, mean, count = compiled(fn)(torch.ones(COLUMNS, dtype=torch.uint8))
    assert (total, mean, count) == (ROWS * COLUMNS, 1, ROWS * COLUMNS)


def test_positions():
    agree(lambda x: torch.arange(2**31 - 2, 2**31 + 2) + x, torch.arange(4), **EXACT)
    assert compiled(lambda: torch.arange(ROWS * COLUMNS).max())() == ROWS * COLUMNS - 1


def test_a_product_with_rows_far_apart():
    def fn(x, weight):
        return x[:: 2**12, :64].float() @ weight

    x = torch.zeros(ROWS, COLUMNS, dtype=torch.uint8)
    x[2**16, :64] = 2
    weight = torch.ones(64, 5)
    torch.testing.assert_close(compiled(fn)(x, weight), fn(x, weight), **EXACT)
