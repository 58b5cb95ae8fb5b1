"""A quick part of the agreement tests, on OpenCL. `DEVICE=opencl pytest` runs them all there."""

import agreement
import pytest
import test_errors
import test_models
import test_random_programs
import test_random_shapes
from agreement import cpu_only, needs_fusee

from bench.workloads import BASIC

pytestmark = [needs_fusee, cpu_only]


@pytest.fixture(autouse=True)
def on_opencl(monkeypatch):
    monkeypatch.setattr(agreement, "DEVICE", "opencl")


@test_random_programs.seeds(0, 2)
def test_programs(seed):
    test_random_programs.check(seed, 24)


def test_a_program_with_symbolic_sizes():
    test_random_programs.check(8, 16, threads=(2, 2), dynamic=True)


@test_random_shapes.FAMILIES
def test_templates(family):
    test_random_shapes.check(family, 0)


def test_a_small_transformer():
    test_models.test_small_transformers("llama", "sdpa")


@pytest.mark.parametrize("name", ["embedding", "index_add"])
def test_an_index_out_of_range(name):
    test_errors.test_an_index_out_of_range(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", BASIC)
def test_workloads(name):
    test_models.test_workloads(name)


@pytest.mark.slow
@test_random_programs.seeds(100, 140)
def test_sweep(seed):
    test_random_programs.check(seed, 4 + seed % 37)
