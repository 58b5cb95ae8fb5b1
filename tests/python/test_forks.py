"""A child that is forked while another thread compiles or runs can do both itself."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
from agreement import compiled, cpu_only, needs_fusee, traced, whole_build
from shipping import shipped
from torch import nn

from fusee._core import locks as _locks

pytestmark = [cpu_only, needs_fusee, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


@pytest.fixture(autouse=True)
def one_thread(set_threads):
    """PyTorch's own parallel kernels hang after a fork."""
    set_threads(1)


def holds_in_child(check):
    child = os.fork()
    if child == 0:
        status = 2
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            status = 0 if check() else 1
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@contextlib.contextmanager
def repeating(work):
    """In another thread."""
    stop, errors = threading.Event(), []

    def repeat():
        try:
            while not stop.wait(0.001):
                work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not errors


@torch.no_grad()
def compiles_and_runs(compiler):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), torch.randn(20, 64)
    run = (
        traced(model, freeze=True) if compiler is traced else compiled(model, fullgraph=False, options={"freeze": True})
    )
    return torch.allclose(run(x), model(x), atol=1e-4)


@pytest.mark.parametrize("compiler", [compiled, traced])
def test_a_child_compiles_while_its_parent_does(compiler):
    # A module that another thread is importing stays locked in the child, as it does in any program.
    assert compiles_and_runs(compiler)
    with repeating(lambda: compiles_and_runs(compiler)):
        for pause in (0.01, 0.03, 0.07, 0.13):
            time.sleep(pause)
            assert holds_in_child(lambda: compiles_and_runs(compiler))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(1 << 22))

    def forward(self, step):
        return self.counts.add_(step).aminmax()


@whole_build
def test_a_child_gets_a_loaded_models_state_between_two_calls(tmp_path):
    step = torch.ones(1)
    loaded = shipped(tmp_path, Counting(), (step,))
    with repeating(lambda: loaded(step)):
        for _ in range(8):
            time.sleep(0.003)
            assert holds_in_child(lambda: torch.equal(*loaded(step)))


def test_a_lock_whose_holder_waits_for_the_fork_is_free_in_the_child(monkeypatch):
    monkeypatch.setattr(_locks, "_PATIENCE_SECONDS", 0.05)
    lock, is_held, has_forked = _locks.new_lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            is_held.set()
            has_forked.wait()

    with repeating(hold):
        is_held.wait()
        is_free = holds_in_child(lambda: lock.acquire(blocking=False))
        has_forked.set()
    assert is_free


def test_a_child_compiles_while_its_parent_waits_inside_a_model(monkeypatch):
    monkeypatch.setattr(_locks, "_PATIENCE_SECONDS", 0.05)
    is_running, has_forked = threading.Event(), threading.Event()
    waiting = traced(lambda x: (is_running.set(), has_forked.wait(), x)[2])

    def call():
        with pytest.raises(RuntimeError, match="cannot trace"):
            [waiting(torch.ones(2)) for _ in range(3)]

    with repeating(call):
        is_running.wait()
        can_compile = holds_in_child(lambda: compiles_and_runs(traced))
        has_forked.set()
    assert can_compile
