"""`fusee.compile` on models that keep their state in any kind of Python object, changed between calls and processes."""

import os
import pathlib
import subprocess
import sys

import holders
import pytest
import torch
from agreement import counting, cpu_only, needs_fusee, traced, whole_build

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
SEEDS = range(8)


def follows_changes(model, is_watched):
    torch._dynamo.reset()
    run = traced(model, fallback=not is_watched)
    with counting() as grown:
        for scale, limit in ((2, 10), (3, 10), (3, 5)):
            holders.check(model, run, scale, limit)
    # Eager answers the call that fills a cache.
    assert grown["kernel_launches"] >= 12 or not is_watched


@pytest.mark.parametrize("kind", holders.HOLDING_ANYTHING + holders.HOLDING_NUMBERS, ids=lambda kind: kind.__name__)
def test_each_kind_is_watched(kind):
    follows_changes(holders.Model([kind], [kind]), is_watched=True)


@pytest.mark.parametrize("kind", holders.OPAQUE, ids=lambda kind: kind.__name__)
def test_what_cannot_be_watched_is_refused(kind):
    with pytest.warns(UserWarning, match="whose state Python cannot see"):
        follows_changes(holders.Model([kind], [kind]), is_watched=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [*SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 200))])
def test_random_models_between_calls(seed):
    follows_changes(*holders.random_model(seed))


PROCESS = """
import sys, holders, torch, fusee
torch.set_grad_enabled(False)
scale, limit, *seeds = map(int, sys.argv[1:])
for seed in seeds:
    model, is_watched = holders.random_model(seed)
    if is_watched:
        holders.check(model, fusee.compile(model, fallback=False), scale, limit)
print(fusee.counters()["graphs"])
"""


@whole_build
@cpu_only
@pytest.mark.parametrize("seeds", [SEEDS, pytest.param(range(8, 100), marks=pytest.mark.slow)], ids=["few", "many"])
def test_random_models_between_processes(seeds, tmp_path):
    def traces(*state):
        environment = os.environ | {"FUSEE_CACHE_DIR": str(tmp_path), "FUSEE_CACHE_BYTES": ""}
        command = [sys.executable, "-c", PROCESS, *map(str, (*state, *seeds))]
        done = subprocess.run(
            command, cwd=pathlib.Path(__file__).parent, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    assert traces(2, 10) > 0 and traces(2, 5) > 0 and traces(2, 10) == 0


@whole_build
def test_the_witness_catches_what_no_key_covers(tmp_path, monkeypatch, log):
    """What a package has cached is taken on trust, so only the real run can show that it differs from last time."""
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FUSEE_CACHE_BYTES")
    source = compile("import functools\nscale = functools.cache(lambda: SCALE)", "/site-packages/settings.py", "exec")
    for value in (2, 3):
        exec(source, package := {"__name__": "settings", "SCALE": value})
        run = fusee.compile(lambda x, scale=package["scale"]: x * scale(), fallback=False)
        assert [run(torch.ones(2)).tolist() for _ in range(2)] == [[value] * 2] * 2
    assert "`mul %0 2 gives torch.float32 2` in the trace, but `mul %0 3 gives torch.float32 2` in eager" in log()
