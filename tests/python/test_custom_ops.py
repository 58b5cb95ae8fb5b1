"""The corners of `torch.library.custom_op`, which works inside a graph with no extra step."""

import pytest
import torch
from agreement import agree, agree_at_sizes, compiled
from torch import Tensor
from torch.library import custom_op


@custom_op("test_custom_ops::shift_all", mutates_args=("targets", "count"))
def shift_all(source: Tensor, targets: list[Tensor], count: Tensor | None, *, by: float = 1.0) -> Tensor:
    for target in targets:
        target.add_(source.sum() * by)
    if count is not None:
        count.add_(1)
    return targets[0] * 2


@custom_op("test_custom_ops::pieces", mutates_args=())
def pieces(x: Tensor, sizes: list[int], how: str, dtype: torch.dtype) -> list[Tensor]:
    return [getattr(piece, how)().to(dtype) for piece in x.split(sizes)]


@custom_op("test_custom_ops::ramp", mutates_args=())
def ramp(count: int, device: torch.device) -> Tensor:
    return torch.arange(2 * count, device=device).view(count, 2).t()


@custom_op("test_custom_ops::constant_rows", mutates_args=())
def constant_rows(x: Tensor) -> Tensor:
    return x.sum(0).expand(x.shape)


@custom_op("test_custom_ops::running_add", mutates_args=("target",))
def running_add(target: Tensor, source: Tensor) -> None:
    for i in range(len(target)):
        target[i] += source[i]


@custom_op("test_custom_ops::with_count", mutates_args=())
def with_count(x: Tensor) -> tuple[Tensor, int]:
    return x + 1, x.shape[0] * 2


shift_all.register_fake(lambda source, targets, count, *, by=1.0: torch.empty_like(targets[0]))
pieces.register_fake(lambda x, sizes, how, dtype: [x.new_empty(size, dtype=dtype) for size in sizes])
ramp.register_fake(lambda count, device: torch.empty(count, 2, dtype=torch.int64, device=device).t())
constant_rows.register_fake(lambda x: x.sum(0).expand(x.shape))
with_count.register_fake(lambda x: (torch.empty_like(x), x.shape[0] * 2))


def lists_and_optionals_are_written(x, y):
    count = torch.zeros(())
    first = shift_all(y, [x[::2], y.exp()], count, by=0.5)
    return first, shift_all(x, [y], None), count


def other_arguments_and_results(x, y):
    parts = pieces(x, [x.shape[0] - 2, 0, 2], "abs", torch.float64)
    return parts, ramp(y.shape[0], x.device), constant_rows(x[:, None] * y)


def unused_results_still_write(x, y):
    shift_all(y, [x], None)
    return x


def arguments_share_storage(x, y):
    running_add(x[1:], x[:-1])
    z = y * 2
    running_add(z, z)
    return z


def an_integer_result(x, y):
    z, count = with_count(x)
    return z * count


@pytest.mark.parametrize(
    "fn",
    [
        lists_and_optionals_are_written,
        other_arguments_and_results,
        unused_results_still_write,
        arguments_share_storage,
        an_integer_result,
    ],
)
def test_a_custom_operator_agrees_with_eager(fn):
    agree_at_sizes(fn, [(torch.randn(n), torch.randn(n + 1)) for n in (5, 8)])


def test_arguments_that_overlap_only_at_a_later_call():
    run = compiled(lambda x, y: running_add(x, y))
    agree(lambda x, y: running_add(x, y), torch.randn(4), torch.randn(4), run=run)
    x = torch.ones(5)
    run(x[1:], x[:-1])
    assert x.tolist() == [1, 2, 3, 4, 5]
