"""Signals during long runs and compiles. Each piece of work here takes many times as long as its bound."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
from agreement import agree, compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import shipped

from fusee import _native

pytestmark = [cpu_only, needs_fusee, pytest.mark.usefixtures("no_grad")]
LONGEST_ANSWER_SECONDS = 3


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def sending(number, after):
    timer = threading.Timer(after, os.kill, (os.getpid(), number))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def assert_interrupted(work, after=0.2):
    """Counts this thread's time on the processor, to which other processes add nothing."""
    start = time.thread_time()
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        with sending(signal.SIGINT, after):
            work()
    assert time.thread_time() - start < after + LONGEST_ANSWER_SECONDS


def already_compiled():
    """Keeps the signal out of Dynamo, whose guards swallow what a handler raises."""
    return torch.compiler.set_stance("fail_on_recompile")


def square(row, side):
    """One matmul, whose operands take no memory."""
    return row.expand(side.shape[0], -1) @ row[:, None].expand(-1, side.shape[0])


SMALL_SQUARE = torch.ones(1 << 17), torch.ones(9)
SIDE = torch.export.Dim("side")


@pytest.fixture(params=["torch.compile", "fusee.compile", pytest.param("fusee.load", marks=whole_build)])
def squaring(request, tmp_path):
    if request.param == "fusee.load":
        return shipped(tmp_path, square, SMALL_SQUARE, dynamic_shapes=(None, {0: SIDE}))
    return compiled(square, dynamic=True) if request.param == "torch.compile" else traced(square, {"side": 0})


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_kernel_and_the_next_call_works(squaring, threads, set_threads):
    set_threads(threads)
    agree(square, *SMALL_SQUARE, run=squaring)
    with already_compiled():
        assert_interrupted(lambda: squaring(SMALL_SQUARE[0], torch.ones(8000)))
    agree(square, *SMALL_SQUARE, run=squaring)


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_the_sort_of_one_long_row(threads, set_threads):
    def mark_largest(x, largest):
        largest.copy_(x.argsort()[-1:])

    set_threads(threads)
    run, largest = compiled(mark_largest, dynamic=True), torch.tensor([-1])
    agree(mark_largest, torch.randperm(300_000).float(), largest, run=run)
    x = torch.rand(20_000_000)
    with already_compiled():
        assert_interrupted(lambda: run(x, largest), after=0.02)
    assert largest.item() == -1


def test_a_handler_that_returns_runs_during_the_call_and_may_call_the_model(set_threads):
    def fill(out, row):
        out.copy_(square(row, out))

    set_threads(2)
    run, out, row, seen = compiled(fill, dynamic=True), torch.zeros(1500, 1500), torch.ones(1 << 15), []
    run(torch.zeros(200, 200), row)

    def handler(*_):
        inner = torch.zeros(200, 200)
        run(inner, row)
        seen.append((out.min().item(), inner.min().item()))

    with already_compiled(), handling(signal.SIGUSR1, handler), sending(signal.SIGUSR1, 0.02):
        run(out, row)
    assert seen == [(0, len(row))]
    assert out.min() == out.max() == len(row)


@whole_build
def test_a_handler_cannot_free_the_buffers_that_the_call_is_writing(tmp_path):
    model = torch.nn.Module()
    model.register_buffer("total", torch.zeros(()))
    model.forward = lambda row, side: model.total.add_(square(row, side).amax()).clone()
    loaded = shipped(tmp_path, model, SMALL_SQUARE, dynamic_shapes=(None, {0: SIDE}))
    with handling(signal.SIGUSR1, lambda *_: loaded.reset()), pytest.raises(RuntimeError, match="signal handler"):
        with sending(signal.SIGUSR1, 0.1):
            loaded(SMALL_SQUARE[0], torch.ones(8000))
    loaded.reset()
    assert loaded(*SMALL_SQUARE) == len(SMALL_SQUARE[0])


def test_a_handlers_own_exception_ends_the_call():
    def handler(*_):
        raise TimeoutError("too slow")

    run = compiled(square, dynamic=True)
    run(*SMALL_SQUARE)
    with already_compiled(), handling(signal.SIGUSR1, handler), pytest.raises(TimeoutError, match="too slow"):
        with sending(signal.SIGUSR1, 0.1):
            run(SMALL_SQUARE[0], torch.ones(8000))


@pytest.mark.parametrize("compile", [compiled, traced])
def test_ctrl_c_ends_a_compile_and_the_next_call_works(compile, monkeypatch):
    def many_kernels(x):
        return [x[: rows + 1].softmax(-1).sum(0) for rows in range(len(x))]

    def signalled_compile(*arguments, native=_native.compile):
        with sending(signal.SIGINT, 0.01):
            finished.append(native(*arguments))

    run, x, finished = compile(many_kernels), torch.randn(150, 37), []
    with monkeypatch.context() as patch, counting() as grown:
        patch.setattr(_native, "compile", signalled_compile)
        assert_interrupted(lambda: run(x), after=60)
    # The arena is planned when the code is finished.
    assert not finished and grown["arena_bytes"] == 0
    agree(many_kernels, x, run=run)
