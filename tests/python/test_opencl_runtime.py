"""How host tensors reach an OpenCL device, whether it shares the host's memory or has its own."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from agreement import agree, compiled, needs_fusee, not_on_cuda

import fusee

pytestmark = [needs_fusee, not_on_cuda("is about OpenCL")]


def on_opencl(fn, dynamic=None, **options):
    return compiled(fn, dynamic=dynamic, options={"device": "opencl", "capture": True, **options})


@pytest.fixture(params=["shared", "discrete"])
def memory(request, monkeypatch):
    monkeypatch.setenv("FUSEE_OPENCL_COPY", str(int(request.param == "discrete")))


def test_inputs_may_lie_anywhere(memory):
    def step(state, a, b):
        return state.add_(a) * b

    run, pool = on_opencl(step, dynamic=True), torch.randn(4096)
    for size, *starts in [(64, 0, 64, 128), (64, 1, 67, 134), (64, 0, 64, 80), (900, 1000, 0, 0), (64, 0, 64, 128)]:
        wanted = pool.clone()
        got, want = (fn(*(base[at : at + size] for at in starts)) for fn, base in ((run, pool), (step, wanted)))
        assert torch.equal(got, want) and torch.equal(pool, wanted)


def test_call_outs_see_and_fill_host_memory(memory):
    def step(state, x):
        state.mul_(2)
        return torch.linalg.pinv(state), torch.linalg.pinv(x.T).T + state

    run = on_opencl(step, fallback=True)
    with pytest.warns(UserWarning, match="pinv"):
        for _ in range(2):
            agree(step, torch.rand(5, 3) + 1, torch.rand(3, 5) + 1, run=run)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.filterwarnings("ignore:.*copied to")
def test_only_frozen_weights_stay_on_a_discrete_device(monkeypatch, freeze):
    monkeypatch.setenv("FUSEE_OPENCL_COPY", "1")
    run, x = on_opencl(lambda model, x: model(x), freeze=freeze), -torch.ones(1, 8)
    # Each model is freed before the next is made, which may then get its addresses.
    for slope in (1.0, 2.0, 3.0):
        model = torch.nn.PReLU(8, slope)
        assert run(model, x).eq(-slope).all()
        model.weight.data.zero_()
        assert run(model, x).eq(-slope if freeze else 0).all()
        del model


def test_a_kernel_may_have_more_parameters_than_the_device_takes(memory):
    """PoCL allows 1,024 bytes of them, which is 128."""

    def step(state, parts, divisor):
        return state.add_(sum(parts[1:], parts[0]) * state), sum(parts[:0:-1], state) // divisor

    run = on_opencl(step, dynamic=True)
    before = fusee.counters().get("bundled_launches", 0)
    for size in (37, 500, 37):
        state, *parts = torch.randint(-9, 9, (141, size)).unbind()
        agree(step, state.clone(), [part.clone() for part in parts], torch.full((size,), 3), run=run)
    assert fusee.counters()["bundled_launches"] >= before + 6
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(state.clone(), [part.clone() for part in parts], torch.full((size,), 0))


def test_a_full_device_gives_an_error_and_stays_usable():
    def outer(x):
        return (x[:, None] * x).cumsum(0)[-1] + 1

    run = on_opencl(outer, dynamic=True)
    with pytest.raises(RuntimeError, match="out of memory"):
        run(torch.ones(1 << 20))
    agree(outer, torch.ones(40), run=run)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    run, x = on_opencl(lambda x: x + 1), torch.randn(3)
    run(x)
    child = os.fork()
    if child == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            run(x)
        except RuntimeError as error:
            os._exit(0 if "'spawn'" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_no_platform(tmp_path):
    code = "from fusee import _native; _native.open_device('opencl', 0)"
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=100)
    assert "RuntimeError: fusee: OpenCL has no device" in done.stderr, done.stderr
