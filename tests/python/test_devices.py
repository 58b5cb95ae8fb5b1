"""The options `device` and `freeze`, and tensors that no one device of ours can take."""

import warnings

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee
from fake_cuda import Fakes

import fusee
from fusee import _native
from fusee._core import devices as _devices

pytestmark = [needs_fusee, cpu_only]


@pytest.fixture
def discrete(monkeypatch):
    """The OpenCL device acts as one with memory of its own."""
    monkeypatch.setenv("FUSEE_OPENCL_COPY", "1")


def refusal(fn, *devices):
    fakes = Fakes()
    with pytest.raises(RuntimeError) as raised:
        fakes.record(fn, *(fakes.like(torch.empty(4), device) for device in devices))
    agree(lambda x: x + 1, torch.randn(3))
    return str(raised.value)


def test_rocm_tensors_are_pointed_to_opencl(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    message = refusal(lambda x: x + 1, "cuda:0")
    assert "ROCm" in message and "'opencl'" in message, message


def test_xpu_tensors_are_pointed_to_opencl():
    with pytest.raises(RuntimeError, match="xpu.*'opencl'"):
        _native.check_device(torch.device("xpu:0"))


@pytest.mark.parametrize(
    ("fn", "devices"),
    [
        (lambda a, b: (a + 1, b + 1), ("cuda:0", "cuda:1")),
        (lambda a, b: (a + 1, b.exp()), ("cuda:0", "cpu")),
        (lambda a, b: (a + 1, b.copy_(a)), ("cuda:0", "cpu")),
    ],
    ids=["two_gpus", "work_on_the_cpu", "write_on_the_cpu"],
)
def test_mixed_devices_are_named(fn, devices):
    if "cuda:1" in devices and torch.cuda.device_count() == 1:
        pytest.skip("where there is a driver, even a fake tensor needs its device")
    assert f"mixed devices, {devices[0]} and {devices[1]}" in refusal(fn, *devices)


def test_a_device_without_kernels_is_left_to_pytorch():
    x = torch.empty(3, device="meta")
    with pytest.warns(UserWarning, match="device 'meta'"):
        assert compiled(lambda x: x + 1, options={"fallback": True})(x).is_meta
    with pytest.raises(RuntimeError, match="device 'meta'"):
        compiled(lambda x: x + 1)(x)


@pytest.mark.parametrize(("asked", "of_tensors"), [("cpu", "cuda:0"), ("opencl", "cuda:0"), ("cuda:1", "cuda:0")])
def test_a_device_that_does_not_fit_cuda_tensors(asked, of_tensors):
    with pytest.raises(ValueError, match=f"'{asked}'.* on {of_tensors}"):
        _devices.open_device(asked, torch.device(of_tensors))


@pytest.mark.parametrize(("device", "cause"), [("cuda", "the tensors are on cpu"), ("opencl:99", "99")])
def test_a_device_that_cannot_be_had_is_an_error_even_with_fallback_on(device, cause):
    with pytest.raises(RuntimeError, match=cause):
        compiled(lambda x: x + 1, options={"device": device, "fallback": True})(torch.randn(3))
    for usable in (torch.device("cpu"), "opencl:0"):
        agree(lambda x: x + 1, torch.randn(3), run=compiled(lambda x: x + 1, options={"device": usable}))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_is_named():
    with pytest.raises(RuntimeError, match="driver"):
        fusee._native.open_device("cuda", 0)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(9))
        self.register_buffer("shift", torch.randn(9))
        self.register_buffer("calls", torch.zeros(9))

    def forward(self, x):
        self.calls += 1
        return x * self.weight + self.shift


def test_only_parameters_and_buffers_that_are_not_written_can_be_frozen():
    model = Scaled()
    recorded = Fakes().record(model, torch.randn(9))
    weights = [recorded.arguments[index] for index in recorded.trace.weights]
    assert {*map(id, weights)} == {id(model.weight), id(model.shift)}


def test_models_that_share_a_frozen_graph_keep_their_own_weights(discrete):
    run = compiled(lambda model, x: model(x), options={"device": "opencl", "freeze": True})
    models = [Scaled(), Scaled()]
    with counting() as grown:
        for model in models * 2:
            x = torch.randn(9)
            torch.testing.assert_close(run(model, x), x * model.weight + model.shift)
    assert grown["graphs"] == 1 and all(model.calls.eq(2).all() for model in models)


@pytest.mark.parametrize(("freeze", "has_weights"), [(False, True), (True, True), (False, False)])
def test_copying_weights_at_each_call_gets_a_warning(freeze, has_weights, discrete):
    fn = torch.nn.Linear(9, 5) if has_weights else torch.nn.ReLU()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = compiled(fn, options={"device": "opencl", "freeze": freeze})
        for _ in range(2):
            agree(fn, torch.randn(3, 9), run=run, within=OPERATOR_BOUND)
    assert sum("'freeze'" in str(warning.message) for warning in caught) == (has_weights and not freeze)


def test_changed_weights_are_seen_on_opencl():
    model = torch.nn.Linear(9, 5)
    run = compiled(model, options={"device": "opencl", "capture": True})
    for _ in range(3):
        agree(model, torch.randn(3, 9), run=run, within=OPERATOR_BOUND)
        model.weight.data.mul_(2)
