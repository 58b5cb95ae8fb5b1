"""The three kinds of matmul on CUDA. Which is chosen shows without a device; the values need DEVICE=cuda."""

import importlib.util
import pathlib
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, OPERATOR_BOUND, agree, agree_at_sizes, compiled, counting, cpu_only, needs_fusee
from fake_cuda import Fakes
from test_cuda_kernels import inspect

from fusee import _native

pytestmark = needs_fusee

KINDS = ["generated", "cublaslt", "cutlass"]
HALVES = [torch.bfloat16, torch.float16]
on_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs DEVICE=cuda")
needs_cutlass = pytest.mark.skipif(not importlib.util.find_spec("cutlass_library"), reason="needs fusee[cutlass]")
every_kind = pytest.mark.parametrize("kind", ["generated", "cublaslt", pytest.param("cutlass", marks=needs_cutlass)])


def linear(x, weight, bias):
    return F.linear(x, weight, bias)


def layer(rows, columns, depth):
    return [(rows, depth), (columns, depth), (columns,)]


def kinds_in(grown):
    return {kind: grown[f"matmuls.{kind}"] for kind in KINDS if grown[f"matmuls.{kind}"]}


def planned(fn, shapes, dtype, architecture=90):
    """How many matmuls of each kind `fn` gets, and its kernels."""
    fakes = Fakes()
    trace = fakes.record(fn, *(fakes.like(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes)).trace
    with counting() as grown:
        functions = trace.program({}, _native.cuda_target(architecture)).device_functions
    return kinds_in(grown), functions


@cpu_only
@pytest.mark.parametrize(
    "dtype, sizes, kind",
    [
        (torch.bfloat16, (128, 768, 768), "generated"),
        (torch.bfloat16, (4096, 4096, 4096), "cublaslt"),
        (torch.float32, (64, 64, 64), "generated"),
        (torch.float32, (2048, 2048, 2048), "cublaslt"),
    ],
)
def test_default_follows_the_size(dtype, sizes, kind, monkeypatch):
    monkeypatch.delenv("FUSEE_MATMUL", raising=False)
    assert planned(linear, layer(*sizes), dtype)[0] == {kind: 1}


@cpu_only
@pytest.mark.parametrize(
    "after, dtype, kernels",
    [
        (torch.relu, torch.bfloat16, 0),
        (lambda y: F.gelu(y, approximate="tanh"), torch.float32, 0),
        # Eager rounds before these, which the library would not.
        (lambda y: F.gelu(y, approximate="tanh"), torch.bfloat16, 1),
        (lambda y: y.float(), torch.bfloat16, 1),
        (F.gelu, torch.float32, 1),
        (lambda y: y.clamp(min=1), torch.float32, 1),
    ],
)
def test_what_the_library_cannot_fuse_is_one_kernel(after, dtype, kernels, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "cublaslt")
    kinds, functions = planned(lambda *args: after(linear(*args)), layer(32, 48, 64), dtype)
    assert kinds == {"cublaslt": 1} and len(functions) == kernels


@cpu_only
@pytest.mark.parametrize(
    "kind, fn, shapes, dtype",
    [
        ("cublaslt", lambda a, b: a[::2, ::2] @ b, [(32, 64), (32, 16)], torch.float32),
        ("cutlass", linear, layer(32, 48, 60), torch.bfloat16),
        ("cutlass", linear, layer(32, 48, 64), torch.float32),
    ],
)
def test_a_forced_kind_leaves_what_it_cannot_do(kind, fn, shapes, dtype, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    assert planned(fn, shapes, dtype)[0] == {"generated": 1}


def in_fp8(x, weight, bias, scale):
    x, weight = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)
    return torch._scaled_mm(x, weight.t(), scale, scale * 2, bias.bfloat16(), out_dtype=torch.bfloat16)


@cpu_only
@pytest.mark.parametrize("architecture, kind", [(80, "generated"), (89, "cublaslt"), (90, "cublaslt")])
def test_fp8_goes_to_the_library_where_the_card_has_it(architecture, kind, monkeypatch):
    monkeypatch.delenv("FUSEE_MATMUL", raising=False)
    assert planned(in_fp8, [*layer(2048, 2048, 2048), ()], torch.float32, architecture)[0] == {kind: 1}


@cpu_only
def test_unknown_kind(monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "fastest")
    with pytest.raises(RuntimeError, match="'fastest', but must be one of: generated, cublaslt, cutlass"):
        planned(linear, layer(32, 48, 64), torch.float32)


@cpu_only
def test_a_cutlass_instance_uses_tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEE_MATMUL", "cutlass")
    kinds, (function,) = planned(lambda *args: linear(*args).relu(), layer(100, 200, 72), torch.bfloat16)
    assert kinds == {"cutlass": 1}
    path = tmp_path / "instance.cubin"
    assert re.search(rf"Function {function.name}:\s+REG:\d+ STACK:0 ", inspect("-res-usage", function, path))
    assert "HMMA.16816.F32.BF16" in inspect("-sass", function, path)


DECLARATIONS_CHECK = """
#include <cublasLt.h>
#include <type_traits>
#include "runtime/cuda/cublaslt_api.h"
using namespace fusee::cublaslt;

template <class R, class... Ours, class S, class... Theirs>
constexpr bool passed_alike(R (*)(Ours...), S (*)(Theirs...)) {
  return sizeof(R) == sizeof(S) &&
         ((sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>) && ...);
}
#define CONSTANT(name, official, value) static_assert(name == official);
#define FUNCTION(name, symbol, ...) static_assert(passed_alike(Functions().name, symbol));
FUSEE_CUBLASLT_CONSTANTS(CONSTANT)
FUSEE_CUBLASLT_FUNCTIONS(FUNCTION)
static_assert(sizeof(Algorithm) == sizeof(cublasLtMatmulAlgo_t));
static_assert(sizeof(Choice) == sizeof(cublasLtMatmulHeuristicResult_t));
static_assert(offsetof(Choice, algorithm) == offsetof(cublasLtMatmulHeuristicResult_t, algo));
"""


@cpu_only
def test_declarations_are_those_of_the_header():
    packages = pathlib.Path(torch.__file__).parents[1]
    folders = [*packages.glob("nvidia/*/include"), *packages.glob("nvidia/*/include/cccl")]
    folders.append(pathlib.Path(__file__).parents[2] / "src")
    command = ["c++", "-std=c++20", "-fsyntax-only", "-xc++", "-", *(f"-I{folder}" for folder in folders)]
    result = subprocess.run(command, input=DECLARATIONS_CHECK, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def randn(shapes, dtype):
    """Sums of products of these stay near 1, where an activation bends."""
    return [(torch.randn(shape) * 0.3).to(dtype) for shape in shapes]


def bound(dtype):
    """Another order of summing may round a half-precision result the other way."""
    return {
        "within": torch.finfo(dtype).eps if dtype in HALVES else 1e-13 if dtype == torch.float64 else OPERATOR_BOUND
    }


FORMS = {
    "linear": (linear, layer(300, 200, 136)),
    "relu": (lambda *args: linear(*args).relu(), layer(1200, 264, 64)),
    "tanh_gelu": (lambda *args: F.gelu(linear(*args), approximate="tanh"), layer(300, 200, 136)),
    "more_after": (lambda x, w, b: linear(x, w, b).sigmoid() + b, layer(300, 200, 136)),
    "deep": (linear, layer(16, 64, 16384)),
    "one_row": (linear, layer(1, 200, 136)),
    "turned_left": (lambda a, b: a.t() @ b, [(136, 72), (136, 200)]),
    "turned_result": (lambda a, b: (a @ b).t().contiguous(), [(72, 136), (136, 200)]),
    "slices": (lambda x, w, b: linear(x[3:, 8:72], w[8:, 16:80], b[8:]), layer(75, 208, 136)),
    "batches": (torch.bmm, [(5, 130, 72), (5, 72, 136)]),
    "shared_operand": (lambda a, b: torch.bmm(a, b.expand(5, -1, -1)), [(5, 130, 72), (72, 136)]),
    "batches_with_bias": (lambda a, b, c: torch.baddbmm(c, a, b), [(5, 130, 72), (5, 72, 136), (136,)]),
    "matrix_addend": (lambda a, b, c: torch.addmm(c, a, b), [(130, 72), (72, 136), (130, 136)]),
}


@on_cuda
@every_kind
@pytest.mark.parametrize("form", FORMS)
def test_values(kind, form, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    fn, shapes = FORMS[form]
    # Each CUTLASS instance takes seconds to compile.
    dtypes = HALVES[: 2 if form == "linear" else 1] if kind == "cutlass" else [*HALVES, torch.float32, torch.float64]
    for dtype in dtypes:
        with counting() as grown:
            agree(fn, *randn(shapes, dtype), **bound(dtype))
        assert kinds_in(grown) == {kind: 1}, dtype


@on_cuda
@pytest.mark.parametrize("kind", ["generated", "cublaslt"])
@pytest.mark.parametrize("rows", [1, 300])
def test_values_in_fp8(kind, rows, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    with counting() as grown:
        agree(in_fp8, *randn([*layer(rows, 208, 144), ()], torch.float32), **bound(torch.bfloat16))
    assert kinds_in(grown) == {kind: 1}


@on_cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(33, 17, 65), (5, 1, 7), (5, 7, 1), (1, 1, 9)], ids=str)
def test_cublaslt_at_odd_sizes(sizes, dtype, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "cublaslt")
    fn = lambda x, w, b: linear(x[1:, 1:], w[1:, 1:], b[:-1]).relu()
    agree(fn, *randn(layer(*(size + 1 for size in sizes)), dtype), **bound(dtype))


@on_cuda
@every_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_relu_keeps_nan(kind, dtype, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    x, weight, bias = randn(layer(256, 256, 64), dtype)
    x[3, 5], bias[7], bias[9] = torch.nan, torch.nan, -torch.inf
    assert agree(lambda *args: linear(*args).relu(), x, weight, bias, **bound(dtype)).isnan().any()


@on_cuda
@every_kind
def test_one_compile_serves_every_length(kind, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    weight, bias = (torch.nn.Parameter(x) for x in randn([(200, 136), (200,)], torch.bfloat16))
    calls = [randn([(batch, length, 136)], torch.bfloat16) for batch, length in [(3, 50), (2, 7), (4, 333)]]
    with counting() as grown:
        agree_at_sizes(lambda x: linear(x, weight, bias), calls, **bound(torch.bfloat16))
    assert kinds_in(grown) == {kind: 1}


@on_cuda
@every_kind
def test_replays_follow_their_inputs(kind, monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", kind)
    fn = lambda x, weight, bias: linear(x + 1, weight, bias) * 2
    run = compiled(fn, options={"capture": True})
    calls = [randn(layer(300, 200, 136), torch.bfloat16) for _ in range(4)]
    results = [run(*args) for args in calls]
    for args, result in zip(calls, results, strict=True):
        agree(fn, *args, run=lambda *_, result=result: result, **bound(torch.bfloat16))
