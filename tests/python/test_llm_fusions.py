"""The fusions of language models: launches, values and near misses on the CPU and OpenCL, and code for CUDA."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, MODEL_BOUND, assert_matches, counting, cpu_only, needs_fusee, tensors
from fake_cuda import Fakes

import fusee
from bench.language import fusion_cases as cases
from bench.language.fusion_cases import FP8, functional_norm, gemma_norm, llama_norm
from fusee import _native

pytestmark = needs_fusee


@pytest.fixture(params=["cpu", "opencl"] if DEVICE == "cpu" else [DEVICE])
def device(request):
    return request.param


def assert_same_codes(got, want):
    """A value on the border between two codes may round to either, since sums are taken in another order."""
    assert got.dtype == want.dtype and got.shape == want.shape
    a, b = got.float(), want.float()
    step = torch.maximum(b.abs() / 8, torch.tensor(2**-9)) if want.dtype == FP8 else 1
    assert ((a - b).abs() <= step).all()
    assert (a != b).float().mean() < 0.002


def launches(fn, arguments, device, dynamic_dims=None, **options):
    """Of one call. Checks the results and the arguments against eager's."""
    dims = dict.fromkeys(range(len(arguments))) | (dynamic_dims or {})
    run = fusee.compile(fn, dims, device=device, fallback=False, **options)
    theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with torch.no_grad(), counting() as grown:
        # Otherwise eager would answer a first call that writes.
        fusee.warm_up(run, *ours)
        results = run(*ours), fn(*theirs)
    for got, want in zip(tensors((results[0], ours)), tensors((results[1], theirs)), strict=True):
        if want.element_size() == 1:
            assert_same_codes(got, want)
        else:
            assert_matches(got, want, **({} if want.element_size() == 2 else {"within": MODEL_BOUND}))
    return grown["kernel_launches"]


def norm_arguments(dtype=torch.float32, width=160):
    return [*(torch.randn(size).to(dtype) for size in ((3, 7, width), (3, 7, width), (width,))), torch.tensor(0.01)]


NORMS = [
    (llama_norm, "static", FP8, False, torch.float32),
    (gemma_norm, "static", torch.int8, True, torch.float32),
    (functional_norm, "token", FP8, True, torch.float32),
    (llama_norm, "token", torch.int8, False, torch.bfloat16),
    (gemma_norm, "group", FP8, True, torch.bfloat16),
    (functional_norm, "group", torch.int8, False, torch.float32),
]


@pytest.mark.parametrize(("norm", "scaling", "codes", "adds", "dtype"), NORMS)
def test_norm_and_quantize(norm, scaling, codes, adds, dtype, device):
    assert launches(cases.norm_and_quantize(norm, scaling, codes, adds), norm_arguments(dtype), device) == 1


def test_sizes_may_be_symbolic_or_odd(device):
    fn = cases.norm_and_quantize(llama_norm, "token", FP8, adds=True)
    assert (
        launches(fn, norm_arguments(width=1027), device, {0: {0: "batch", 1: "tokens"}, 1: {0: "batch", 1: "tokens"}})
        == 1
    )
    fn = cases.norm_and_quantize(llama_norm, "group", torch.int8, adds=True)
    assert launches(fn, norm_arguments(width=2080), device, {0: 0, 1: 0}) == 1


def test_nothing_between_reaches_memory():
    fn = cases.norm_and_quantize(llama_norm, "group", FP8, adds=True)
    assert fusee.explain(fn, *norm_arguments()).graphs[0].memory.arena < 64
    assert launches(fn, norm_arguments(), DEVICE, passes={"fuse_rows": False}) > 2


@pytest.mark.parametrize(("scaling", "codes"), [("static", FP8), ("token", torch.int8), ("group", FP8)])
def test_silu_and_quantize(scaling, codes, device):
    assert (
        launches(cases.silu_and_quantize(scaling, codes), [torch.randn(9, 192), torch.tensor(0.01)], device, {0: 0})
        == 1
    )


@pytest.mark.parametrize(
    ("scaling", "codes", "count"), [("static", FP8, 1), ("static", torch.int8, 1), ("token", FP8, 2)]
)
def test_attention_and_quantize(scaling, codes, count, device):
    """A token's scale depends on all heads, and so has to wait for them."""
    arguments = [*(torch.randn(2, 3, 20, 32) for _ in range(3)), torch.tensor(0.01)]
    assert launches(cases.attention_and_quantize(scaling, codes), arguments, device) == count


@pytest.mark.parametrize(
    ("norm", "turns_first", "tokens"), [(llama_norm, False, 5), (gemma_norm, True, 5), (functional_norm, False, 1)]
)
def test_norm_rotate_and_cache(norm, turns_first, tokens, device):
    """The other launch checks the slots."""
    arguments = cases.cache_arguments(2, tokens, 4, 2, 32, 12)
    assert launches(cases.norm_rotate_and_cache(norm, turns_first), arguments, device) == 2


@pytest.mark.skipif(DEVICE == "cuda", reason="any of the writes to one place may stay")
def test_the_last_write_to_a_slot_wins(device):
    arguments = cases.cache_arguments(2, 70, 4, 2, 32, 80)
    arguments[4] = torch.randint(5, (70,))
    assert launches(cases.norm_rotate_and_cache(llama_norm), arguments, device) == 2


def test_a_bad_slot_raises(device):
    arguments = cases.cache_arguments(1, 3, 4, 2, 32, 8)
    run = fusee.compile(cases.norm_rotate_and_cache(llama_norm), device=device, fallback=False)
    torch.no_grad()(run)(*arguments)
    arguments[4][1] = 8
    with torch.no_grad(), pytest.raises(IndexError):
        run(*arguments)
        fusee.synchronize()


def scaled_by(statistic):
    def run(x, weight):
        y = llama_norm(x, weight)
        return (y / statistic(y.abs()) * 100).clamp(-448, 448).to(FP8)

    return run


def reads_the_old_cache(x, weight):
    old = x[:2].sum(-1, keepdim=True)
    x[1:3] = llama_norm(x[:2], weight)
    return old, x[1:3].amax(-1)


NEAR_MISSES = {
    "a scale for the tensor": scaled_by(lambda y: y.amax()),
    "a scale for each column": scaled_by(lambda y: y.amax(0)),
    "a neighbour's scale": scaled_by(lambda y: y.amax(-1, keepdim=True).roll(1, 0)),
    "scales across the rows": scaled_by(lambda y: y.amax(-1)),
    "a write that overlaps its source": reads_the_old_cache,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, device):
    assert launches(NEAR_MISSES[name], [torch.randn(32, 32), torch.randn(32)], device) > 1


def test_near_misses_of_the_other_fusions(device):
    def across_tokens(both, scale):
        return cases.quantized((F.silu(both) * both).T, "token", FP8, scale)[0].T.float() * both.amax(0)

    def kept_attention(q, scale):
        heads = F.scaled_dot_product_attention(q, q, q)
        return heads, cases.quantized(heads, "static", FP8, scale)

    assert launches(lambda *x: across_tokens(*x).sum(), [torch.ones(9, 64), torch.tensor(1.0)], device) > 1
    assert launches(kept_attention, [torch.randn(1, 2, 9, 32), torch.tensor(0.01)], device) > 1


@pytest.mark.parametrize(("widths", "bias"), [([48, 16, 16], True), ([40, 40], False)])
def test_projections_merge(widths, bias, device):
    model, x = cases.Projections(64, widths, bias), torch.randn(2, 5, 64)
    run = fusee.compile(model, device=device, fallback=False, freeze=True)
    with torch.no_grad():
        with counting() as first:
            assert_matches(run(x), model(x), within=MODEL_BOUND)
        with counting() as second:
            run(x)
    assert first["rewrites.merge_projections"] == len(widths) - 1
    assert second["kernel_launches"] == 2


def test_projections_of_other_activations_stay_apart(device):
    model = cases.Projections(32, [32, 32])
    with counting() as grown:
        launches(lambda x: model.layers[0](x) * model.layers[1](x + 1), [torch.randn(5, 32)], device, freeze=True)
    assert grown["rewrites.merge_projections"] == 0


@cpu_only
def test_they_compile_for_cuda():
    half = [x.bfloat16() if x.is_floating_point() else x for x in cases.cache_arguments(2, 5, 4, 2, 64, 12)]
    fused = [
        (cases.norm_and_quantize(llama_norm, "token", FP8, True), norm_arguments(torch.bfloat16, 1024), 1),
        (cases.norm_and_quantize(gemma_norm, "group", torch.int8, True), norm_arguments(width=1024), 1),
        (cases.silu_and_quantize("group", FP8), [torch.randn(9, 256), torch.tensor(0.01)], 1),
        (
            cases.attention_and_quantize("static", FP8),
            [*torch.randn(3, 2, 3, 20, 64).bfloat16(), torch.tensor(0.01)],
            1,
        ),
        (cases.norm_rotate_and_cache(llama_norm), half, 2),
    ]
    for fn, arguments, count in fused:
        fakes = Fakes()
        trace = fakes.record(fn, *map(fakes.like, arguments)).trace
        functions = trace.program({}, _native.cuda_target(90)).device_functions
        assert len(functions) == count and all(function.binary for function in functions)
