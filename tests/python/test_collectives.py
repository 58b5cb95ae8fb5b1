"""Collectives in compiled graphs, on Gloo ranks over the loopback interface. As a script, this is one rank."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from agreement import cpu_only, needs_fusee

import fusee

pytestmark = [needs_fusee, cpu_only]
raw = torch.ops._c10d_functional


def in_place(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1


def everything(x):
    world, ranks = dist.group.WORLD, dist.get_world_size()
    total = collectives.all_reduce(x.sin(), "sum", world)
    gathered = raw.wait_tensor(raw.all_gather_into_tensor(x + total, ranks, world.group_name))
    part = raw.wait_tensor(raw.reduce_scatter_tensor(gathered.cos(), "sum", ranks, world.group_name))
    return collectives.all_to_all_single(gathered * 2, None, None, world) + 1, in_place(part)


def check_rank(rank, ranks, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    torch.manual_seed(rank)
    torch.set_grad_enabled(False)
    settings = {"backend": "fusee", "fullgraph": True, "options": {"fallback": False}}
    run = torch.compile(everything, dynamic=True, **settings)
    for rows in (300, 7):
        x = torch.randn(rows, 64)
        for got, want in zip(run(x), everything(x), strict=True):
            torch.testing.assert_close(got + 0, want + 0, atol=1e-5, rtol=1e-5)
    assert fusee.counters()["graphs"] == 1

    finish = torch.compile(lambda pending: raw.wait_tensor(pending) + 1, **settings)
    for _ in range(3):
        pending = raw.all_reduce(torch.ones(1 << 20), "sum", dist.group.WORLD.group_name)
        assert finish(pending).unique().tolist() == [ranks + 1]
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_they_give_eagers_results(ranks, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), str(ranks), tmp_path / "store"] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * ranks


if __name__ == "__main__":
    check_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
