"""Random programs match eager at each instruction set, with the same bits on 1, 2 and 3 threads.

A failure prints its program as a script. To run it again, select its seed: `pytest -k seed123`.
"""

import functools

import pytest
import torch
from agreement import DEVICE, OPERATOR_BOUND, agree_on_threads, cpu_only, moved
from random_program import random_program

source_of = functools.cache(random_program)


def check(seed, statements, threads=(1, 2, 3), dynamic=False):
    scope = {}
    with torch.device("cpu"):
        source = source_of(seed, statements)
        print(source)
        exec(compile(source, f"<random program {seed}>", "exec"), scope)
    arguments = moved(scope["arguments"], "cuda" if DEVICE == "cuda" else "cpu")
    agree_on_threads(scope["program"], arguments, threads, dynamic, within=OPERATOR_BOUND)


def seeds(start, stop):
    return pytest.mark.parametrize("seed", range(start, stop), ids="seed{:03}".format)


@seeds(0, 8)
def test_programs(seed, instruction_set):
    check(seed, 24)


@seeds(8, 12)
def test_programs_with_symbolic_sizes(seed):
    check(seed, 16, threads=(2,), dynamic=True)


@pytest.mark.slow
@seeds(100, 300)
def test_sweep(seed, instruction_set):
    check(seed, 4 + seed % 37)


@pytest.mark.slow
@seeds(300, 360)
def test_sweep_with_symbolic_sizes(seed):
    check(seed, 4 + seed % 23, threads=(2,), dynamic=True)


@cpu_only
def test_a_seed_names_one_program():
    assert random_program(5, 10) == random_program(5, 10) != random_program(6, 10)
