"""`freeze`, `quantize` and `fusee.release_weights`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, MODEL_BOUND, OPERATOR_BOUND, agree, compiled, counting, cpu_only, needs_fusee, traced
from fake_cuda import Fakes
from test_models import TRANSFORMERS, scrambled

import fusee
from fusee import _native
from fusee._core.options import Options

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
FORMATS = [None, "bf16", "fp8", "int8", "int4"]
# What rounding does to normal weights, as a share of a product's root mean square, and a quarter more.
ERRORS = {None: 1e-6, "bf16": 3e-3, "fp8": 0.034, "int8": 0.016, "int4": 0.105}
BITS = {None: 32, "bf16": 16, "fp8": 8.25} | (
    {"int8": 8.25, "int4": 4.125} if DEVICE == "cpu" else {"int8": 8.5, "int4": 4.5}
)
HOST_SETS = list(_native.instruction_sets())
SETS = HOST_SETS + ["avx512bf16-emulated", "amx-emulated"] * ("avx512" in HOST_SETS)


@pytest.fixture(params=[*SETS, "opencl"] if DEVICE == "cpu" else [DEVICE])
def place(request, monkeypatch):
    if request.param in SETS:
        monkeypatch.setenv("FUSEE_CPU", request.param)
    return {"device": "cpu" if request.param in SETS else request.param}


def linear(weight, bias=True):
    layer = torch.nn.Linear(*weight.shape[::-1], bias, dtype=weight.dtype)
    layer.weight.copy_(weight)
    return layer


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def levels(rows, columns, lowest, highest):
    """Whole numbers, with the lowest in each group of 32, times a power of two for each group."""
    numbers = torch.randint(lowest + 1, highest + 1, (rows, columns)).float()
    numbers[:, ::32] = lowest
    return numbers * 2.0 ** torch.randint(-2, 2, (rows, -(-columns // 32))).repeat_interleave(32, 1)[:, :columns]


@pytest.mark.parametrize("form", FORMATS)
def test_odd_sizes_at_any_batch(form, place):
    layer = linear(torch.randn(77, 200))
    run = traced(layer, freeze=True, quantize=form, **place)
    with counting() as grown:
        for rows in (1, 2, 3, 7, 13, 16, 17, 70, 600):
            x = torch.randn(rows, 200)
            assert error(run(x), layer(x)) < ERRORS[form] * (1.25 if rows < 13 else 1)
    # A GPU reads a lone matrix where it lies.
    assert (grown["graphs"], grown["rewrites.freeze_weights"]) == (1, form is not None or place["device"] == "cpu")


@pytest.mark.parametrize("form", [None, "bf16", "int8"])
@pytest.mark.parametrize("rows, columns", [(3, 1), (12, 33), (33, 16), (600, 77)])
def test_fixed_sizes(rows, columns, form):
    depth = 200 if columns > 1 else 1030  # A smaller matrix would stay exact.
    layer, x = linear(torch.randn(columns, depth)), torch.randn(rows, depth)
    got = traced(layer, {"input": []}, freeze=True, quantize=form)(x)
    assert (got - layer(x)).square().mean().sqrt() < 2 * ERRORS[form] * depth**0.5


@pytest.mark.parametrize("rows", [5, 40])
def test_numbers_that_a_gpus_4_bits_hold_come_out_exactly(rows):
    layer = linear(levels(40, 100, -8, 7))
    run = traced(layer, {"input": []}, quantize="int4", device="opencl" if DEVICE == "cpu" else DEVICE)
    agree(layer, levels(rows, 100, -127, 127), run=run, within=OPERATOR_BOUND)


@pytest.mark.parametrize("form", ["int8", "int4"])
def test_the_largest_products_do_not_overflow(form, place):
    signs = torch.tensor([1.0, -1.0])[:, None]
    layer = linear(signs.repeat(100, 32), bias=False)
    agree(layer, signs.repeat(1, 32), run=traced(layer, {"input": []}, quantize=form, **place), within=0.01)


@pytest.mark.parametrize("form", FORMATS[1:])
@pytest.mark.parametrize("rows", [4, 20])
def test_zeros_and_what_is_not_finite(rows, form):
    weight, x = torch.randn(16, 64), torch.randn(rows, 64)
    weight[0], weight[1, 5], x[0], x[1, 40], x[2, 3] = 0, torch.nan, 0, torch.nan, torch.inf
    layer = linear(weight, bias=False)
    got, want = traced(layer, quantize=form)(x), layer(x)
    assert torch.equal(got.isfinite(), want.isfinite()) and (got[want == 0] == 0).all()


@pytest.mark.parametrize("form", FORMATS)
def test_bits_per_weight(form):
    layer = linear(torch.randn(128, 128))
    with counting() as grown:
        traced(layer, freeze=True, quantize=form)(torch.randn(2, 128))
    assert 8 * grown["packed_bytes"] / 128**2 == BITS[form] or (form is None and DEVICE != "cpu")


@pytest.mark.parametrize(("name", "form", "dtype"), [("bert", None, torch.float32), ("vit", "int8", torch.bfloat16)])
def test_encoders(name, form, dtype):
    model, inputs = TRANSFORMERS[name]()
    model = scrambled(model).to(dtype)
    with counting() as grown:
        got = compiled(model, options={"freeze": True, "quantize": form})(**inputs).last_hidden_state
    assert error(got, model(**inputs).last_hidden_state) < (0.03 if form else MODEL_BOUND)
    assert grown["rewrites.merge_projections"] == 4 and got.dtype == dtype


@pytest.mark.skipif(DEVICE != "cpu" or "avx512" not in HOST_SETS, reason="needs products in bf16")
@pytest.mark.parametrize("is_shared", [False, True])
def test_activations_that_a_product_would_round_are_stored_so(is_shared, monkeypatch):
    monkeypatch.setenv("FUSEE_CPU", "avx512bf16-emulated")
    first, second, x = linear(torch.randn(70, 40)), linear(torch.randn(70, 70)), torch.randn(20, 40)

    def layers(x):
        hidden = first(x).relu()
        return second(hidden) + hidden if is_shared else second(hidden)

    with counting() as grown:
        got = compiled(layers, options={"quantize": "bf16"})(x)
    assert grown["rewrites.narrow_activations"] == (not is_shared)
    assert torch.equal(got, compiled(layers, options={"quantize": "bf16", "passes": {"narrow_activations": False}})(x))


def test_a_changed_weight_is_packed_again():
    layer, x = linear(torch.randn(32, 32)), torch.randn(4, 32)
    run = traced(layer, quantize="bf16")
    changes = [
        lambda: None,
        lambda: layer.weight.neg_(),
        lambda: setattr(layer.weight, "data", torch.randn(32, 32)),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(32, 32))),
        lambda: layer.load_state_dict(linear(torch.randn(32, 32)).state_dict()),
    ]
    for change in changes:
        change()
        with counting() as grown:
            assert max(error(run(x), layer(x)) for _ in range(2)) < 2 * ERRORS["bf16"]
        assert grown["packed_bytes"] == 2 * 32 * 32


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.also_read = (
            torch.nn.Embedding(320, 32),
            linear(torch.randn(32, 32)),
            linear(torch.randn(32, 32)),
        )

    def forward(self, tokens):
        return F.linear(self.also_read(self.inner(self.table(tokens))) + self.also_read.weight[0], self.table.weight)


def test_released_weights_are_freed_and_the_model_still_runs():
    model, tokens = Tied(), torch.randint(320, (9,))
    twin, run = copy.deepcopy(model), traced(model, quantize="int4")
    with pytest.raises(ValueError, match="none of this model's weights is packed"):
        fusee.release_weights(model)
    before = run(tokens)
    assert error(before, twin(tokens)) < 2 * ERRORS["int4"]
    old = [weakref.ref(layer.weight) for layer in (model.table, model.inner, model.also_read)]
    assert fusee.release_weights(model) == 4 * (320 * 32 + 32 * 32)
    gc.collect()
    assert [weight() is None for weight in old] == [True, True, False]
    assert torch.equal(run(tokens), before) and torch.equal(traced(model, quantize="int4")(tokens), before)
    for other in (model, traced(model), traced(model, quantize="int8")):
        with pytest.raises(RuntimeError, match="released"):
            other(tokens)


@cpu_only
@pytest.mark.parametrize("form", FORMATS[1:])
def test_they_compile_for_cuda(form):
    fakes = Fakes()
    model = fakes.move(Tied().bfloat16())
    trace = fakes.record(model, fakes.like(torch.zeros(4, dtype=torch.int64)), options=Options(quantize=form)).trace
    target = _native.cuda_target(90)
    program = trace.program({}, target)
    recipes = _native.compile_recipes(
        [each.recipe for each in program.packings[:1]], _native.CompileOptions({}, target)
    )
    assert bool(recipes) == (form != "bf16")
    programs = program, *(recipe.program for recipe in recipes)
    assert all(function.binary for each in programs for function in each.device_functions)
