"""The prediction of speed on many threads. Where a time matters, it is made up."""

import pytest
import torch
from agreement import cpu_only, needs_fusee

from bench.scaling import NO_KEY, Task, measure, play, tasks_from

pytestmark = [needs_fusee, cpu_only]


def test_few_tasks_leave_threads_idle():
    assert play([Task(NO_KEY, 1, 1)] * 64, 16) == (4, 64)
    assert play([Task(NO_KEY, 1, 1)] * 17, 16) == (2, 17)
    assert play([], 16) == (0, 0)


def test_a_thread_that_runs_out_steals():
    assert play([Task(NO_KEY, 5, 5)] + [Task(NO_KEY, 1, 1)] * 5, 2)[0] == pytest.approx(5)


def test_each_thread_pays_for_preparing():
    tasks = tasks_from([0] * 8, [4] + [1] * 7, [4] * 8)
    assert play(tasks, 1) == (11, 11)
    assert play(tasks, 4) == (5, 20)


def test_it_times_every_task_of_a_model(no_grad):
    kernels, _ = measure(torch.nn.Softmax(-1), {"input": torch.randn(64, 1024)}, 1)
    (kernel,) = kernels
    assert kernel.name.startswith("softmax") and len(kernel.tasks) > 1
