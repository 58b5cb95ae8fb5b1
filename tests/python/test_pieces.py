"""Splitting operators, builds for chosen sizes, the warm-up, and captures that serve smaller batches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, MODEL_BOUND, agree, compiled, counting, needs_fusee, traced

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
LAYERS = 4
SPLIT = {"splitting_ops": ["test_pieces::mix"]}
seen = []


@torch.library.custom_op("test_pieces::mix", mutates_args=["history"])
def mix(x: torch.Tensor, history: torch.Tensor, layer: int) -> torch.Tensor:
    """Every row depends on all rows and on all earlier calls. Its strides are not those that its fake promises."""
    seen.append((layer, len(x)))
    history.mul_(0.5).add_(x.mean(0))
    return (x + history).T.contiguous().T


mix.register_fake(lambda x, history, layer: torch.empty_like(x))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.before = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(LAYERS))
        self.after = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(LAYERS))
        self.history = torch.nn.Buffer(torch.zeros(16))

    def forward(self, x, gain=1):
        x = x * gain
        for layer, (before, after) in enumerate(zip(self.before, self.after, strict=True)):
            x = x + after(mix(before(F.rms_norm(x, [16])), self.history, layer))
        # A scale that all rows share, which padding would spoil.
        return x / x.abs().amax() - x.mean(0)


def serve(twin, run, *batches):
    with counting() as grown:
        for batch in batches:
            agree(twin, torch.randn(batch, 16), run=run, within=MODEL_BOUND)
    return grown


def with_twin(**options):
    model = Model()
    return copy.deepcopy(model), traced(model, **options)


def test_layers_give_pieces_and_identical_ones_compile_once():
    twin, run = with_twin(**SPLIT)
    grown = serve(twin, run, 1, 5, 40)
    assert (grown["graphs"], grown["pieces"], grown["pieces_compiled"]) == (1, 2 * LAYERS + 1, 3)
    seen.clear()
    run(torch.randn(3, 16))
    assert seen == [(layer, 3) for layer in range(LAYERS)]


def test_after_the_warm_up_nothing_compiles(log):
    twin, run = with_twin(**SPLIT, compile_sizes=[1, 8])
    seen.clear()
    with counting() as grown:
        fusee.warm_up(run, torch.randn(3, 16))
    assert grown["pieces_compiled"] == 3 * 3 and not seen
    assert "built for the size 8 in" in log()
    grown = serve(twin, run, 8, 1, 2, 100)
    assert grown["kernels_compiled"] == grown["graphs"] == 0
    with pytest.raises(RuntimeError, match="after the warm-up, since the number of arguments"):
        run(torch.randn(3, 16), 2)
    fusee.warm_up(run, torch.randn(3, 16), 2)
    agree(twin, torch.randn(3, 16), 2, run=run, within=MODEL_BOUND)


def test_a_batch_of_one_that_is_traced_apart_leaves_other_sizes_free():
    fn = lambda x, y: (x if x.shape[0] == 1 else -x).sum(0) + y
    run = traced(fn)
    fusee.warm_up(run, torch.randn(3, 16), torch.randn(4, 16))
    for first, second in ((1, 1), (1, 5), (2, 1)):
        agree(fn, torch.randn(first, 16), torch.randn(second, 16), run=run, within=MODEL_BOUND)


def test_a_size_gets_its_own_build():
    """Rows of one are not reduced."""
    run = traced(lambda x: x - x.sum(0), compile_sizes=[1])
    fusee.warm_up(run, torch.randn(3, 16))
    assert [serve(lambda x: x - x.sum(0), run, batch)["kernel_launches"] for batch in (1, 2)] == [1, 2]


def test_a_piece_in_eager_finds_a_wrong_one():
    twin, run = with_twin(**SPLIT, eager_pieces=[2 * LAYERS])
    x = torch.randn(3, 16)
    with fusee.Library("test_pieces_fault") as library:
        library.kernel(torch.ops.aten.abs, {"cpu": "CPU", "cuda": "CUDA", "opencl": "OpenCL"}[DEVICE], lambda x: x * x)
        wrong = traced(copy.deepcopy(twin), **SPLIT)
        fusee.warm_up(wrong, x)
        assert not torch.allclose(wrong(x), copy.deepcopy(twin)(x), atol=1e-3)
        assert serve(twin, run, 3)["pieces_compiled"] == 2


@pytest.mark.parametrize("device", ["cpu", "opencl"] if DEVICE == "cpu" else [DEVICE])
@pytest.mark.filterwarnings("ignore:.*copied at each call")
def test_a_batch_takes_the_next_captured_size(device):
    twin, run = with_twin(**SPLIT, capture_sizes=[2, 8], device=device)

    def counts(*batches):
        grown = serve(twin, run, *batches)
        return [grown[name] / (LAYERS + 1) for name in ("captures", "replays")]

    assert counts(8, 2) == [2, 0]
    assert counts(5, 1, 8, 3, 2) == [0, 5]
    assert counts(9, 40, 9) == [0, 0]


def test_a_whole_step_is_captured():
    fn = lambda x: (x / x.abs().amax()).softmax(0)
    grown = serve(fn, traced(fn, capture_sizes=[16]), 3, 16, 1, 17)
    assert (grown["captures"], grown["replays"]) == (1, 2)


def test_torch_compile_takes_the_same_options():
    model = Model()
    grown = serve(copy.deepcopy(model), compiled(model, dynamic=True, options=SPLIT | {"capture_sizes": [8]}), 5, 7)
    assert (grown["pieces"], grown["pieces_compiled"], grown["replays"]) == (2 * LAYERS + 1, 3, LAYERS + 1)


@torch.library.custom_op("test_pieces::attend", mutates_args=["cache"])
def attend(x: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    seen.append((x, cache.data_ptr()))
    cache[-1] += x.sum(0)
    return x + cache.sum(0)


attend.register_fake(lambda x, cache: torch.empty_like(x))


def test_a_cache_is_written_where_it_lies_by_pieces_and_by_the_operator():
    def fn(x, caches):
        before, row = caches.clone(), caches[1, 0]
        for layer in range(3):
            caches[layer, 1] = x[0] * 2
            x = attend(x.tanh(), caches[layer]) + row
        return x, before * 1, caches[2]

    run, caches = traced(fn, {"caches": []}, splitting_ops=[attend]), torch.randn(5, 4, 16)[2:]
    for batch in (3, 3, 7):
        agree(fn, torch.randn(batch, 16), caches, run=run, within=MODEL_BOUND)
    seen.clear()
    with counting() as grown:
        assert run(torch.randn(2, 16), caches)[2].data_ptr() == caches[2].data_ptr()
    assert [address for _, address in seen] == [each.data_ptr() for each in caches] and not grown["graphs"]


def test_a_splitting_operator_gets_eagers_strides_and_may_keep_its_operand():
    fn = lambda x, cache: attend((x * 2)[:, ::2], cache) + attend((x + 1)[:, :8].T.contiguous().T, cache)
    run, x = traced(fn, splitting_ops=[attend]), torch.randn(5, 16)
    fusee.warm_up(run, x, torch.zeros(2, 8))
    seen.clear()
    run(x, torch.zeros(2, 8)), run(-x, torch.zeros(2, 8))
    assert torch.equal(seen[0][0], x[:, ::2] * 2) and torch.equal(seen[1][0], x[:, :8] + 1)
    assert seen[1][0].stride() == (1, 5)


def test_overlapping_arguments_are_traced_again_in_pieces():
    def fn(x, cache, other):
        other.mul_(2)
        return attend(x, cache) + other

    run = traced(fn, splitting_ops=[attend])
    for _ in range(2):
        x, ours = torch.randn(3, 16), torch.randn(4, 16)
        theirs = ours.clone()
        torch.testing.assert_close((run(x, ours[:3], ours[1:]), ours), (fn(x, theirs[:3], theirs[1:]), theirs))


def test_a_fake_kernel_that_promises_another_shape_is_named():
    @torch.library.custom_op("test_pieces::shorten", mutates_args=())
    def shorten(x: torch.Tensor) -> torch.Tensor:
        return x[1:].clone()

    shorten.register_fake(torch.empty_like)
    run = traced(lambda x: shorten(x + 1) * 2, splitting_ops=[shorten])
    fusee.warm_up(run, torch.ones(3))
    with pytest.raises(RuntimeError, match=r"shorten gave a torch.float32 tensor of shape \[2\]"):
        run(torch.ones(3))
