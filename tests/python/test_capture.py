"""Capture and replay, which must change nothing but the time."""

import concurrent.futures
import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import OPERATOR_BOUND, agree, assert_matches, compiled, counting, needs_fusee

pytestmark = needs_fusee
CAPTURE = {"capture": True}


def layers(x, weight):
    """Enough launches for a CUDA graph, of few kernels."""
    for _ in range(4):
        x = F.softmax(x * weight, -1) * 8
    return x


def arguments(rows=6):
    return torch.randn(rows, 32), torch.randn(32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0, 0)),
        (CAPTURE, (1, 2)),
        ({"mode": "reduce-overhead"}, (1, 2)),
        ({"mode": "reduce-overhead", "capture": False}, (0, 0)),
    ],
)
def test_counters(options, expected):
    run = compiled(layers, options=options)
    with counting() as grown:
        for _ in range(3):
            agree(layers, *arguments(), run=run, within=OPERATOR_BOUND)
    assert (grown["captures"], grown["replays"]) == expected


def test_replays_take_new_addresses_and_leave_held_results_alone():
    run = compiled(layers, options=CAPTURE)
    calls = [arguments() for _ in range(4)]
    calls += [calls[0], (calls[1][0], calls[2][1])]
    results = [run(*call) for call in calls]
    assert len({result.data_ptr() for result in results}) == len(calls)
    for call, result in zip(calls, results, strict=True):
        assert_matches(result, layers(*call), within=OPERATOR_BOUND)


def test_a_result_can_be_the_next_input():
    run, (got, weight) = compiled(layers, options=CAPTURE), arguments()
    for _ in range(4):
        want, got = layers(got, weight), run(got, weight)
        assert_matches(got, want, within=OPERATOR_BOUND)


def test_changed_weights_are_seen():
    run, (x, weight) = compiled(layers, options=CAPTURE), arguments()
    changes = [
        lambda: None,
        lambda: weight.mul_(2),
        lambda: weight.data.neg_(),
        lambda: setattr(weight, "data", torch.randn(32)),
        lambda: setattr(weight, "data", torch.randn(33)[1:]),
        lambda: weight.data.neg_(),
    ]
    for change in changes:
        change()
        assert_matches(run(x, weight), layers(x, weight), within=OPERATOR_BOUND)


def test_each_set_of_sizes_is_captured_once_and_the_oldest_are_dropped():
    run = compiled(layers, dynamic=True, options=CAPTURE)

    def captures(row_counts):
        with counting() as grown:
            for rows in row_counts:
                agree(layers, *arguments(rows), run=run, within=OPERATOR_BOUND)
        return grown["captures"]

    # The larger one moves the arena from under the first.
    assert captures([3, 3000, 3, 7, 3000, 7]) == 3
    assert captures(range(40, 80)) == 40
    assert captures([79, 3]) == 1


def test_state_is_updated_by_every_replay():
    def step(x, weight, state):
        return state.add_(layers(x + state, weight)) * 2

    run = compiled(step, options=CAPTURE)
    states = [torch.zeros(6, 32), torch.ones(6, 32), torch.ones(6 * 32 + 1)[1:].view(6, 32)]
    for state in states * 2:
        call, wanted = arguments(), copy.deepcopy(state)
        assert_matches(run(*call, state), step(*call, wanted), within=OPERATOR_BOUND)
        assert_matches(state, wanted, within=OPERATOR_BOUND)


@pytest.mark.parametrize("moved", [(64, 70), (0, 6)], ids=["written", "read"])
def test_an_input_that_moves_onto_another_is_noticed(moved):
    def step(state, x):
        return state.add_(1) * x

    run, pool = compiled(step, options=CAPTURE), torch.randn(128)
    for starts in ((0, 70), moved, (0, 70)):
        wanted = pool.clone()
        got, want = (fn(*(base[at : at + 32] for at in starts)) for fn, base in ((run, pool), (step, wanted)))
        assert torch.equal(got, want) and torch.equal(pool, wanted)


def test_a_call_out_runs_at_every_replay():
    def noisy(x, weight):
        return layers(layers(x, weight) + torch.rand_like(x), weight)

    run = compiled(noisy, options=CAPTURE)
    for seed in range(3):
        call = arguments()
        torch.manual_seed(seed)
        want = noisy(*call)
        torch.manual_seed(seed)
        assert_matches(run(*call), want, within=OPERATOR_BOUND)


def test_a_replay_reports_a_bad_index_and_works_afterwards():
    def lookup(table, weight, indices):
        return layers(table[indices], weight)

    run, call = compiled(lookup, options=CAPTURE), arguments()
    for _ in range(2):
        agree(lookup, *call, torch.tensor([5, 0]), run=run, within=OPERATOR_BOUND)
        with pytest.raises(IndexError, match="index out of range"):
            run(*call, torch.tensor([6, 0]))


def test_threads_replay_at_once():
    run = compiled(layers, options=CAPTURE, fullgraph=False)
    calls = [arguments() for _ in range(60)]
    device = calls[0][0].device

    def in_thread(call):
        # Dynamo guards on the default device, which belongs to a thread.
        torch.set_default_device(None if device.type == "cpu" else device.type)
        return run(*call)

    run(*calls[0])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(in_thread, calls))
    for call, result in zip(calls, results, strict=True):
        assert_matches(result, layers(*call), within=OPERATOR_BOUND)
