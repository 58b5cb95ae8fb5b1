import logging
import os
import pathlib
import sys
import warnings
import zlib

import pytest
import torch

sys.path.append(str(pathlib.Path(__file__).parents[2]))  # For `bench.workloads`.
pytest.register_assert_rewrite("agreement")

import agreement  # noqa: E402
from agreement import BACKEND, DEVICE, INSTRUCTION_SETS, WAYS, needs_fusee  # noqa: E402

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
    # Its tests are for the CPU, and import torchao, which `make gpu-check` does not ask for.
    collect_ignore = ["test_quantized_models.py"]


# Tests count what is compiled. Those about the cache give it a folder of their own.
os.environ["FUSEE_CACHE_BYTES"] = "0"
os.environ["FUSEE_TUNING_DIR"] = "/nonexistent"


# These files compare operators with eager, and do so by every way in.
_OPERATOR_TESTS = """
    attention convolution depthwise dtypes edge_values elementwise images indexing known_traps linear_algebra losses
    matmul mutation near_misses norms pooling random_programs random_shapes recurrent reductions roi_align scattering
    searching sort special
""".split()
# By default, one in so many of their tests also runs by each of the other ways.
_SLICE = 16


def pytest_configure(config):
    config.addinivalue_line("markers", "only_by(*ways): for a test that the other ways in cannot pass by design")


def pytest_addoption(parser):
    parser.addoption("--way", action="append", choices=WAYS, help="run only the tests of operators, all by this way in")


def pytest_generate_tests(metafunc):
    if (BACKEND, DEVICE) != ("fusee", "cpu") or metafunc.module.__name__.removeprefix("test_") not in _OPERATOR_TESTS:
        return
    marks = list(metafunc.definition.iter_markers())
    # A test that looks at Fusee itself counts what one way does.
    ways = next(
        (mark.args for mark in marks if mark.name == "only_by"), WAYS[:1] if needs_fusee.mark in marks else WAYS
    )
    metafunc.parametrize("way_in", ways, indirect=True, ids=[pytest.HIDDEN_PARAM, *ways[1:]])


def pytest_collection_modifyitems(config, items):
    def is_chosen(item):
        way = getattr(item, "callspec", None) and item.callspec.params.get("way_in")
        if config.getoption("way"):
            return way in config.getoption("way")
        return way in (None, WAYS[0]) or zlib.crc32(item.name.encode()) % _SLICE == 0

    items[:] = filter(is_chosen, items)


@pytest.fixture(autouse=True)
def way_in(request, monkeypatch):
    monkeypatch.setattr(agreement, "WAY", getattr(request, "param", WAYS[0]))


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
