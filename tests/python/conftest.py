import logging
import pathlib
import sys

import pytest
import torch

sys.path.append(str(pathlib.Path(__file__).parents[2]))  # For `bench.workloads`.
pytest.register_assert_rewrite("agreement")

from agreement import INSTRUCTION_SETS  # noqa: E402

# pytest would capture Dynamo's structured trace, and print pages of it under each failure.
logging.getLogger("torch.__trace").disabled = True


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Runs the test once for each instruction set that the host has."""
    monkeypatch.setenv("FUSEE_CPU", request.param)
    return request.param


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
