"""Writes through `reshape` and `contiguous`, where a count from data decides whether eager copies."""

import pytest
import torch
from agreement import EXACT, agree, compiled, counting, needs_fusee, not_in_2_11, traced, whole_build
from shipping import shipped

pytestmark = [needs_fusee, not_in_2_11("a count of 0 fails an assertion of Dynamo's")]

WAYS = ["torch.compile", "fusee.compile", pytest.param("file", marks=whole_build)]
COUNTS = (2, 1, 0, 4, 3)


def with_positive_rows(count):
    x = torch.rand(4, 4) + 1
    x[count:, 0] = -1
    return x


def rows(x):
    return x[x[:, 0] > 0]


def count_of(x):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 4)
    return count


def by_way(way, folder, fn):
    if way == "file":
        return shipped(folder, fn, (with_positive_rows(2),))
    return compiled(fn) if way == "torch.compile" else torch.no_grad()(traced(fn))


def agree_at_counts(fn, run):
    for count in COUNTS:
        x = with_positive_rows(count)
        want_x, got_x = x.clone(), x.clone()
        torch.testing.assert_close((run(got_x), got_x), (fn(want_x), want_x), rtol=0, atol=0, msg=f"at {count}")


SOURCES = [
    lambda x: rows(x).t(),
    lambda x: rows(x)[:, :2],
    lambda x: rows(x)[:, ::2],
    lambda x: rows(x).view(-1, 2, 2).permute(1, 0, 2),
    lambda x: rows(x).view(-1, 2, 2).permute(2, 1, 0),
    lambda x: (x * 1).narrow(1, 0, count_of(x)),
    lambda x: torch.zeros(3, 2 * count_of(x)).t(),
]
CHOICES = [
    lambda y: y.contiguous(),
    lambda y: y.reshape(-1),
    lambda y: y.flatten(0, 1),
    lambda y: torch.ravel(y),
    lambda y: y.reshape(y.shape[::-1]),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("writes_result", [True, False])
def test_a_write_reaches_the_other_side_as_in_eager(way, writes_result, tmp_path):
    def fn(x):
        results = []
        for source in SOURCES:
            for choose in CHOICES:
                operand = source(x)
                result = choose(operand)
                (result if writes_result else operand).add_(1)
                results += [operand.clone(), result.clone()]
        return results

    run = by_way(way, tmp_path, fn)
    agree_at_counts(fn, run)
    with counting() as grown:
        agree_at_counts(fn, run)
    assert (grown["graphs"], grown["fallback_calls"], grown["witness_calls"]) == (0, 0, 0)


def through_two_choices(x):
    y = rows(x)
    y.t().contiguous().t().contiguous().mul_(2)
    return y


def to_an_input(x):
    x.narrow(1, 0, count_of(x)).reshape(-1).add_(1)
    return x * 2


def through_repeated_rows(x):
    row = x[0] * 1
    return row.expand(count_of(x), 4).contiguous().add_(1).clone(), row


def through_a_view_with_gaps(x):
    y = rows(x)
    y[:, :2].reshape(-1, 2, 1).contiguous().add_(1)
    return y


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fn", [through_two_choices, to_an_input, through_repeated_rows, through_a_view_with_gaps])
def test_where_a_write_goes(fn, way, tmp_path):
    agree_at_counts(fn, by_way(way, tmp_path, fn))


def test_a_choice_by_strides_that_the_trace_lacks_raises():
    def fn(x):
        y = rows(x)
        y[:, ::3].reshape(-1).contiguous().add_(1)
        return y

    run = compiled(fn)
    agree(fn, with_positive_rows(2), run=run, **EXACT)
    with pytest.raises(RuntimeError, match="which tensors a write reaches"):
        run(with_positive_rows(1))
