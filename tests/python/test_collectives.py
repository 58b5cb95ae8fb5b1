"""Collectives in compiled graphs, and ranks that disagree or die."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from agreement import EXACT, agree, compiled, counting, cpu_only, needs_fusee, traced
from ranks import on_ranks, passes_on_ranks

import fusee

pytestmark = [needs_fusee, cpu_only]
raw = torch.ops._c10d_functional
CLOSE = {"atol": 1e-5, "rtol": 1e-5}
FRONT_ENDS = {"dynamo": lambda fn: compiled(fn, dynamic=True), "trace": traced}


def total(x, how="sum", group=None):
    return collectives.all_reduce(x, how, group or dist.group.WORLD)


def own_numbers(*sizes):
    torch.manual_seed(dist.get_rank())
    return torch.randn(sizes)


def functional(x):
    world, ranks = dist.group.WORLD, dist.get_world_size()
    gathered = raw.wait_tensor(raw.all_gather_into_tensor(x + total(x.sin()), ranks, world.group_name))
    part = raw.wait_tensor(raw.reduce_scatter_tensor(gathered.cos(), "sum", ranks, world.group_name))
    return collectives.all_to_all_single(gathered * 2, None, None, world) + 1, part + total(x.t(), "max").t()


def in_place(x):
    y = x * 2
    dist.all_reduce(y)
    dist.all_reduce(x, dist.ReduceOp.MIN)
    gathered = x.new_empty(dist.get_world_size() * x.shape[0], x.shape[1])
    dist.all_gather_into_tensor(gathered, y + x)
    dist.reduce_scatter_tensor(y, gathered.sin())
    return y + 1


@pytest.mark.parametrize(("ranks", "front_end"), [(2, "dynamo"), (3, "trace")])
def test_they_give_eagers_results(ranks, front_end):
    def check():
        for fn in (functional, in_place):
            run = FRONT_ENDS[front_end](fn)
            with counting() as grown:
                for rows in (1200, 7):
                    agree(fn, own_numbers(rows, 64), run=run, **CLOSE)
            assert grown["graphs"] == 1

    passes_on_ranks(ranks, check)


def test_dtypes_uneven_splits_and_groups():
    def check():
        rank = dist.get_rank()
        pair, _ = dist.new_subgroups(2)
        sent, received = [(rank + other) % 3 for other in range(4)], [(other + rank) % 3 for other in range(4)]

        def fn(x):
            traded = collectives.all_to_all_single(x[: sum(sent)], received, sent, dist.group.WORLD)
            sums = [total(x.long()), total(x.bfloat16(), group=pair), total(x[0, 0]), total(x[:0]), total(x.double())]
            return [y + 0 for y in (traded, *sums, collectives.all_gather_tensor(x.to(torch.int8), 1, pair))]

        agree(fn, (own_numbers(8, 5) * 9).round(), run=traced(fn, {"x": []}), **EXACT)

    passes_on_ranks(4, check)


def test_an_argument_may_still_be_on_its_way():
    def check():
        finish, double = compiled(lambda pending: raw.wait_tensor(pending) + 1), compiled(lambda pending: pending * 2)
        for _ in range(3):
            pending = raw.all_reduce(torch.ones(1 << 20), "sum", dist.group.WORLD.group_name)
            assert finish(pending).unique().tolist() == [3]
            assert double(total(torch.ones(1 << 20))).unique().tolist() == [4]

    passes_on_ranks(2, check)


def test_work_fills_the_time_between_a_start_and_its_wait():
    def fn(x, weight):
        return total(x).exp() + x @ weight

    def order(**passes):
        found = fusee.explain(fn, own_numbers(32, 32), torch.eye(32), fusee_options={"passes": passes})
        names = [kernel.name for kernel in found.graphs[0].kernels]
        return [word for name in names for word in ("matmul", "wait", "all_reduce") if name.startswith(word)]

    def check():
        assert order() == ["all_reduce", "matmul", "wait"]
        assert order(overlap_collectives=False) == ["all_reduce", "wait", "matmul"]
        agree(fn, own_numbers(32, 32), own_numbers(32, 32), **CLOSE)

    passes_on_ranks(2, check)


def test_an_error_leaves_nothing_in_flight():
    def fn(x, index):
        return total(x) + (x[index] @ x.t()).sum()

    def check():
        run, x = compiled(fn), own_numbers(64, 64)
        with pytest.raises(IndexError):
            run(x, torch.tensor([64, 0]))
        agree(fn, x, torch.tensor([3, 0]), run=run, within=1e-5)

    passes_on_ranks(2, check)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (
            lambda x: total(x[:, : 2 + dist.get_rank()]),
            r"Collective 1 is all_reduce\(sum\) of 8 f32 on rank 0, but .* 12",
        ),
        (lambda x: total(total(x), "max" if dist.get_rank() else "sum"), r"Collective 2 .* but all_reduce\(max\)"),
        (lambda x: total(total(x) if dist.get_rank() else x), "Collective 2 is missing on rank 0"),
    ],
)
def test_ranks_with_different_programs_say_so(fn, words):
    def check():
        with pytest.raises(RuntimeError, match="the ranks compiled different programs. " + words):
            traced(fn)(torch.ones(4, 4))
        assert traced(total)(torch.ones(2)).tolist() == [2, 2]

    passes_on_ranks(2, check)


@pytest.mark.parametrize("rows", [4, 9], ids=["known sizes", "new sizes"])
def test_a_rank_that_dies_is_an_error_for_the_others(rows):
    def check():
        run = traced(total)
        run(torch.ones(4))
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        if dist.get_rank() == 1:
            os._exit(1)
        with pytest.raises(RuntimeError, match="fusee: .*One has died"):
            run(torch.ones(rows))
        return "raised"

    assert on_ranks(3, check) == ["raised", None, "raised"]


def test_each_rank_has_its_own_entry_in_the_cache(tmp_path):
    def fn(x):
        return total(x * dist.get_rank()) + dist.get_rank()

    def run():
        os.environ.update(FUSEE_CACHE_BYTES=str(1 << 30), FUSEE_CACHE_DIR=str(tmp_path))
        with counting() as grown:
            return traced(fn)(torch.ones(2)).tolist(), grown

    def outcomes(ranks):
        return [(result[0], grown["graphs"]) for result, grown in on_ranks(ranks, run)]

    assert outcomes(2) == [(1, 1), (2, 1)]
    assert outcomes(2) == [(1, 0), (2, 0)]
    assert outcomes(3) == [(3, 1), (4, 1), (5, 1)]


def test_what_cannot_be_waited_for_later_is_refused():
    # In PyTorch 2.11 the tracer sees a broadcast only as c10d's operator.
    cause = "would have to be waited for at once" if torch.__version__ < "2.12" else "has no functional form"

    def check():
        with pytest.raises(RuntimeError, match=cause):
            traced(lambda x: dist.broadcast(x, 0))(torch.ones(2))
        with pytest.raises(RuntimeError, match="has no functional form"):
            traced(lambda x: dist.all_reduce(x, async_op=True).wait())(torch.ones(2))

    passes_on_ranks(2, check)
