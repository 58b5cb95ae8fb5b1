"""Threads, concurrent callers, forks and profilers. Nothing here depends on how long a call takes."""

import concurrent.futures
import os
import pathlib
import re
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    OPERATOR_BOUND,
    agree,
    agree_on_threads,
    assert_matches,
    bits,
    compiled,
    cpu_only,
    needs_fusee,
    not_on_cuda,
)


def block(x, weight):
    y = F.layer_norm(F.linear(x, weight).relu(), x.shape[-1:])
    return F.linear(y, weight).softmax(-1) + x


@cpu_only
def test_the_bits_do_not_depend_on_the_threads():
    def fn(x, weight, image, filters, i):
        heads = x.view(1, -1, 4, 64).transpose(1, 2)
        return {
            "block": block(x, weight),
            "few_rows": F.linear(x[:2], weight),
            "long_product": image.view(2, -1) @ image.view(2, -1).t(),
            "attention": [F.scaled_dot_product_attention(q, heads, heads) for q in (heads / 8, heads[:, :, :1] / 8)],
            "convolution": F.conv2d(image, filters, padding=1),
            "sums": (image.sum(), image.var(), x.sum(0), x.cumsum(0)),
            "index_add": x[:5].index_add(0, i, x),
        }

    args = torch.randn(300, 256), torch.randn(256, 256) / 16, torch.rand(2, 16, 90, 90), torch.randn(24, 16, 3, 3)
    agree_on_threads(fn, (*args, torch.randint(5, (300,))), (1, 2, 3, 16), within=OPERATOR_BOUND)


def test_concurrent_callers_get_their_own_answers():
    run, weight = compiled(block, dynamic=True, fullgraph=False), torch.randn(96, 96) / 10
    inputs = [torch.randn(rows, 96) for rows in (200, 200, 7, 49, 515, 200)]
    agree(block, inputs[0], weight, run=run, within=OPERATOR_BOUND)
    together = threading.Barrier(len(inputs))

    def call(x):
        together.wait()
        return [run(x, weight) for _ in range(30)]

    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        for x, results in zip(inputs, pool.map(call, inputs), strict=True):
            for result in results:
                assert_matches(result, block(x, weight), within=OPERATOR_BOUND)


@not_on_cuda("a fault is raised by whichever thread next asks the device")
def test_an_error_reaches_only_the_caller_that_caused_it():
    run, table = compiled(lambda i, table: F.embedding(i, table) * 2, fullgraph=False), torch.randn(10, 64)
    good = torch.randint(10, (5000,))
    run(good, table)

    def call(bad):
        for _ in range(30):
            if bad:
                with pytest.raises(IndexError):
                    run(good + 1, table)
            else:
                assert torch.equal(run(good, table), table[good] * 2)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [False, True, False, True]))


def seen_during_calls(callers, is_seen):
    """Each caller keeps adding 1 to a buffer of its own. Does this thread ever see `is_seen(samples)`?

    A sample is a few elements spread over a buffer: they differ only while a kernel is part of the way through it.
    """
    run, stop = compiled(lambda x: x.add_(1), fullgraph=False), threading.Event()
    buffers = [torch.zeros(1 << 23) for _ in range(callers)]
    samples = [buffer.numpy()[:: 1 << 18] for buffer in buffers]
    run(buffers[0])

    def call(buffer):
        for _ in range(500):
            if not stop.is_set():
                run(buffer)

    with concurrent.futures.ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(call, buffer) for buffer in buffers]
        while not stop.wait(0.0005) and not all(call.done() for call in calls):
            if is_seen(lambda caller: set(samples[caller].tolist())):
                stop.set()
        for call in calls:
            call.result()
    return stop.is_set()


@cpu_only
def test_python_runs_while_a_kernel_does(set_threads):
    set_threads(1)
    assert seen_during_calls(1, lambda sample: len(sample(0)) > 1)


@cpu_only
def test_callers_run_side_by_side(set_threads):
    def both_under_way(sample):
        before, other, after = sample(0), sample(1), sample(0)
        return len(before) > 1 and len(other) > 1 and before == after

    set_threads(1)
    assert seen_during_calls(2, both_under_way)


@cpu_only
@needs_fusee
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_call_in_a_forked_child_completes(set_threads):
    set_threads(2)
    run, args = compiled(block), (torch.randn(515, 256), torch.randn(256, 256) / 16)
    want = bits(agree(block, *args, run=run, within=OPERATOR_BOUND))
    child = os.fork()
    if child == 0:
        status = 2
        try:
            signal.alarm(60)
            # PyTorch's own parallel kernels hang after a fork, so NumPy reads the result.
            status = int(any(run(*args).numpy().tobytes() != want for _ in range(3)))
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert bits(run(*args)) == want


@needs_fusee
def test_the_profiler_shows_calls_and_none_of_pytorchs_kernels():
    run, args = compiled(block), (torch.randn(17, 32), torch.randn(32, 32))
    run(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            run(*args)
    names = [event.name for event in profile.events()]
    assert names.count("fusee::run") == 3
    assert not [name for name in names if re.match(r"aten::.*(mm|linear|norm|softmax|relu|add|copy)", name)]


@cpu_only
@needs_fusee
def test_kernels_are_named_for_perf_only_on_request(monkeypatch):
    path = pathlib.Path(f"/tmp/perf-{os.getpid()}.map")
    path.unlink(missing_ok=True)
    monkeypatch.delenv("FUSEE_PERF_MAP", raising=False)
    agree(block, torch.randn(17, 32), torch.randn(32, 32) / 6, within=OPERATOR_BOUND)
    assert not path.exists()

    monkeypatch.setenv("FUSEE_PERF_MAP", "1")
    agree(block, torch.randn(19, 48), torch.randn(48, 48) / 7, within=OPERATOR_BOUND)
    lines = path.read_text().splitlines()
    path.unlink()
    assert all(re.fullmatch(r"[0-9a-f]+ [0-9a-f]+ fusee_\S+", line) for line in lines), lines
    assert any(" fusee_matmul" in line for line in lines), lines
