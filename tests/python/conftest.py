import logging
import os
import pathlib
import sys
import warnings

import pytest
import torch

sys.path.append(str(pathlib.Path(__file__).parents[2]))  # For `bench.workloads`.
pytest.register_assert_rewrite("agreement")

from agreement import DEVICE, INSTRUCTION_SETS  # noqa: E402

# pytest would capture Dynamo's structured trace, and print pages of it under each failure.
logging.getLogger("torch.__trace").disabled = True

if DEVICE == "cuda":
    # Unlike `set_default_device`, this changes neither what Dynamo traces nor which paths PyTorch's modules take.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


# Tests count what is compiled. Those about the cache give it a folder of their own.
os.environ["FUSEE_CACHE_BYTES"] = "0"
os.environ["FUSEE_TUNING_DIR"] = "/nonexistent"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def static_by_default():
    """Threads that call with `dynamic=True` race on this setting in PyTorch 2.11, and may leave it off."""
    with torch._dynamo.config.patch(assume_static_by_default=True):
        yield


@pytest.fixture(autouse=DEVICE == "cuda")
def working_context():
    """After a wild access every later test would fail too, so the process ends, and pytest-xdist starts another."""
    yield
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"CUDA cannot be used again: {error}")


@pytest.fixture(
    params=INSTRUCTION_SETS if DEVICE == "cpu" else INSTRUCTION_SETS[:1], ids=None if DEVICE == "cpu" else [DEVICE]
)
def instruction_set(request, monkeypatch):
    """Runs the test once for each instruction set that the host has."""
    monkeypatch.setenv("FUSEE_CPU", request.param)
    return request.param


@pytest.fixture
def constant_floats_on_cuda():
    """Dynamo puts a symbolic float in a tensor of the default type, and cannot then read it back from CUDA."""
    with torch._dynamo.config.patch(specialize_float=DEVICE == "cuda"):
        yield


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def log(monkeypatch, capfd):
    """Gives what Fusee has logged since it was last asked."""
    monkeypatch.setenv("FUSEE_LOG", "1")
    return lambda: capfd.readouterr().err


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
