"""Sizes times a fraction, and inputs without elements, by every way in."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import compiled, counting, cpu_only, needs_fusee, traced, whole_build
from shipping import as_module, shipped
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only]
ways = pytest.mark.parametrize("way", ["torch.compile", "fusee.compile", pytest.param("file", marks=whole_build)])


def for_any_size(way, folder, model, x, dims, **options):
    if way == "torch.compile":
        return compiled(model, dynamic=True, options=options)
    if way == "fusee.compile":
        return torch.no_grad()(traced(model, {0: dims}, **options))
    shapes = torch.export.ShapesCollection()
    shapes[x] = dict.fromkeys(dims, torch.export.Dim.DYNAMIC)
    return shipped(folder, model, (x,), None, shapes.dynamic_shapes(as_module(model), (x,)), **options)


@ways
def test_a_size_times_a_fraction_rounds_as_in_python(way, tmp_path):
    # PyTorch cannot save the other two in a `.pt2`.
    roundings = (torch.sym_int,) if way == "file" else (torch.sym_int, math.ceil, round)

    def fn(x):
        n = x.shape[0]
        scaled = (n * 0.7, 0.55 * n, n / 1.1, n * math.sqrt(2))
        return [x.new_ones(how(value)) for value in scaled for how in roundings]

    run = for_any_size(way, tmp_path, fn, torch.ones(23), [0])
    run(torch.ones(23))
    with counting() as grown:
        for n in (*range(5, 400, 5), *range(11, 400, 11), 1290, 2570, 100_000, 700_010):
            assert [*map(len, run(torch.ones(n)))] == [*map(len, fn(torch.ones(n)))], n
    assert grown["graphs"] == grown["fallback_calls"] == 0


@pytest.mark.parametrize("way", ["torch.compile", "fusee.compile"])
def test_two_products_round_twice(way):
    fn = lambda x: x.new_ones(torch.sym_int(x.shape[0] * 0.7 * 3))
    run = for_any_size(way, None, fn, None, [0])
    assert [len(run(torch.ones(n))) for n in (7, 10, 7, 10)] == [14, 21, 14, 21]


@ways
def test_fractional_scale_factors_compile_once(way, tmp_path):
    fn = lambda x: (F.interpolate(x, scale_factor=0.7, mode="bilinear"), F.interpolate(x, scale_factor=1.3))
    images = [torch.randn(1, 2, *pixels) for pixels in [(13, 17), (10, 30), (90, 7), (170, 20)]]
    run = for_any_size(way, tmp_path, fn, images[0], [2, 3])
    run(images[0])
    with counting() as grown:
        for x in images:
            torch.testing.assert_close(list(run(x)), list(fn(x)), rtol=1e-4, atol=1e-4)
    assert grown["graphs"] == 0


@ways
def test_the_nearest_mode_ignores_a_factor_where_eager_does(way, tmp_path):
    def fn(x):
        images = (x, x.contiguous(memory_format=torch.channels_last), x[..., :20])
        return [F.interpolate(image, scale_factor=(1.05, 2.001)) for image in images]

    x = torch.randn(2, 4, 10, 80)
    run = for_any_size(way, tmp_path, fn, x, [0])
    for _ in range(2):
        torch.testing.assert_close(list(run(x)), fn(x), rtol=0, atol=0)


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32)), (64,)),
    "cnn": lambda: (
        nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 32)),
        (8, 8, 8),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (5, 32)),
}


@ways
@pytest.mark.parametrize("name", ["mlp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cnn", "encoder"))])
def test_an_empty_batch_needs_no_weights(way, name, tmp_path):
    if (way, name) == ("torch.compile", "encoder") and torch.__version__ < "2.12":
        pytest.skip("in PyTorch 2.11, Dynamo cannot trace the layer's fused operator")
    model, sizes = MODELS[name]()
    x = torch.randn(3, *sizes)
    want = model.eval()(x).detach()
    run = for_any_size(way, tmp_path, model, x, [0], freeze=True)
    torch.testing.assert_close([run(x), run(x)], [want, want], rtol=1e-4, atol=1e-4)
    if way == "fusee.compile":
        assert fusee.release_weights(model) > 0
    for _ in range(2):
        assert run(x[:0]).shape == want[:0].shape


@whole_build
def test_a_files_cache_may_start_empty(tmp_path):
    class Attention(nn.Module):
        def forward(self, x, keys, values):
            keys, values = torch.cat([keys, x], 1), torch.cat([values, -x], 1)
            return F.scaled_dot_product_attention(x, keys, values), keys

    call = lambda new, old: (torch.randn(2, new, 8), torch.randn(2, old, 8), torch.randn(2, old, 8))
    new, old = torch.export.Dim("new"), torch.export.Dim("old")
    run = shipped(tmp_path, Attention(), call(3, 5), None, [{1: new}, {1: old}, {1: old}])
    for args in (call(4, 0), call(1, 0), call(0, 3), call(2, 7)):
        torch.testing.assert_close(run(*args), Attention()(*args))


@whole_build
@pytest.mark.parametrize("question", [lambda n: 30 < n * n < 40, lambda n: torch.sym_sqrt(n * n) == 6.0])
def test_guards_that_leave_a_size_one_value_are_named(question, tmp_path):
    fn = lambda x: x + 1 if question(x.shape[0]) else x
    with pytest.warns(UserWarning, match=r"calls must have x.shape\[0\] == 6"):
        shipped(tmp_path, fn, (torch.ones(6),), None, [{0: torch.export.Dim.DYNAMIC}])
