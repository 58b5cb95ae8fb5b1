"""Operators of very many tensors, and long chains of writes, which are cut into several small kernels."""

import pytest
import torch
from agreement import EXACT, agree, agree_at_sizes, counting, cpu_only, needs_fusee, traced
from fake_cuda import Fakes

from fusee import _native


def many(count, *sizes):
    return [torch.randn(sizes) for _ in range(count)]


def test_wide_concats():
    def fn(xs, weight):
        return {
            "rows": torch.cat(xs),
            "columns": torch.cat([*xs, xs[0][:, :0], xs[0], xs[1].long()], 1).relu(),
            "stacked": torch.stack([x * 2 for x in xs], -1),
            "turned": torch.cat([x.t() for x in xs]).t(),
            "multiplied": torch.cat([xs[0] @ weight, *xs[1:]]) @ weight,
            "channels_last": torch.cat([x.expand(2, 2, 3, 5).permute(0, 3, 1, 2) + 1 for x in xs], 1),
        }

    agree(fn, many(35, 3, 5), torch.randn(5, 5))


def test_a_wide_concat_reads_a_tensor_before_it_is_written_and_is_written_itself():
    def fn(xs, target):
        joined = torch.cat([target[:2], *xs])
        target.copy_(torch.cat([*xs, target[-2:]]).flip(0))
        xs[0].add_(1)
        joined[3] = 7
        return joined

    agree(fn, many(34, 2, 3), torch.randn(70, 3), **EXACT)


def test_a_wide_concat_at_several_sizes():
    fn = lambda x: (torch.cat([x[i % 2 :] + i for i in range(34)]), torch.cat([x * i for i in range(34)], 1))
    agree_at_sizes(fn, [(torch.randn(sizes),) for sizes in [(3, 5), (4, 40), (9, 2)]], **EXACT)


@needs_fusee
@pytest.mark.parametrize(("dim", "count"), [(0, 40), (1, 40), pytest.param(0, 600, marks=pytest.mark.slow)])
def test_each_part_may_have_a_length_of_its_own(dim, count):
    fn = lambda xs: torch.cat(xs, dim)
    run = traced(fn, {"xs": dim})
    for longest in (4, 9):
        agree(
            fn, [torch.randn(2 + i % longest, 3).movedim(0, dim).contiguous() for i in range(count)], run=run, **EXACT
        )


def filled(out, x):
    for i in range(20):
        out[i] = x[i] + 1
    return out


def recurrent(x):
    out = x.clone()
    for i in range(1, 20):
        out[:, i] += out[:, i - 1]
    return out.t()


def with_an_old_version(x):
    out = x * 2
    for i in range(40):
        out[i % 20] += i
        if i == 9:
            old = out.clone()
    return out + old


def scattered(x):
    out, rows = x.exp(), x[0].argsort()
    for i in range(20):
        out.index_add_(0, rows[i : i + 1], x[i : i + 1])
    return out.sum(0), out


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: filled(torch.zeros(22, 20), x),
        lambda x: (filled(x.t().clone(), x), x.t().clone()),
        lambda x: filled(torch.zeros(20, 2, 20).transpose(1, 2)[..., 1], x) * 2,
        lambda x: filled(x, x.flip(0)),
        recurrent,
        with_an_old_version,
        scattered,
    ],
    ids=["zeros", "start_is_read", "through_views", "input", "recurrent", "old_version", "scatters"],
)
def test_long_chains_of_writes(fn):
    agree(fn, torch.randn(20, 20))


@needs_fusee
@cpu_only
def test_a_long_chain_of_writes_needs_no_copies():
    with counting() as grown:
        agree(lambda x: filled(filled(x.repeat(9, 1), x)[20:], x)._base, torch.randn(20, 50))
    assert grown["arena_bytes"] < 180 * 50 * 4


@needs_fusee
@cpu_only
def test_no_kernel_grows_with_the_number_of_parts():
    """In its code, or in its parameters, for which CUDA has 4 KiB. Each part has its own length here."""

    def largest_kernel(count):
        fakes = Fakes()
        parts = [fakes.like(torch.empty(5, 6 + i)) for i in range(count)]
        recorded = fakes.record(lambda xs: torch.cat(xs, 1), parts, dynamic=True)
        sources = [function.source for function in recorded.trace.program({}, _native.cuda_target(90)).device_functions]
        return max(map(len, sources)), max(source.count("i64 integer") for source in sources)

    code, integers = largest_kernel(40)
    more_code, more_integers = largest_kernel(96)
    assert more_code < 1.2 * code and more_integers <= integers
