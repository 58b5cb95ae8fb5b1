"""The single operations that are timed, a function for each part of the benchmark."""

import math
import os
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from unittest import mock

import torch
import torch.nn.functional as F

from bench.gpu.generic_copy import generic_copy
from bench.gpu.settings import Settings

Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Case:
    name: str
    function: Function
    inputs: tuple[torch.Tensor, ...]
    #: What stands in for the function, by the name of its column. Eager is one more.
    engines: dict[str, Function]
    #: Without these, the rate is of the bytes of the inputs and the result.
    flops: int = 0


def compiled(function: Function, settings: Settings, dynamic: bool = False) -> Function:
    # Dynamo keeps what it compiled with the code object, so each use gets its own.
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, dynamic=dynamic, **settings.compile_arguments("fusee-no-capture"))


def with_matmul(kind: str, function: Function) -> Function:
    """Forces the kind of matmul during the first call, which compiles, and makes sure that it ran."""
    is_compiled = False

    def call(*inputs: torch.Tensor) -> torch.Tensor:
        nonlocal is_compiled
        if is_compiled:
            return function(*inputs)
        import fusee

        before = fusee.counters().get(f"matmuls.{kind}", 0)
        with mock.patch.dict(os.environ, FUSEE_MATMUL=kind):
            result = function(*inputs)
        if fusee.counters().get(f"matmuls.{kind}", 0) == before:
            raise RuntimeError(f"the matmul was not of the kind {kind}")
        is_compiled = True
        return result

    return call


def short_name(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float32: "fp32"}[dtype]


def bandwidth(settings: Settings) -> Iterator[Case]:
    rows, columns = (64, 256) if settings.small else (32768, 4096)
    for dtype in (torch.bfloat16, torch.float32):
        x, y = torch.randn(2, rows, columns, dtype=dtype, device=settings.torch_device).unbind()
        weight, bias = x[0].clone(), x[1].clone()
        yield Case(f"{short_name(dtype)} device-to-device copy", torch.clone, (x,), {})
        operations: dict[str, tuple[Function, tuple[torch.Tensor, ...]]] = {
            "relu(x * y + 1)": (lambda x, y: torch.relu(x * y + 1), (x, y)),
            "silu(x) * y": (lambda x, y: F.silu(x) * y, (x, y)),
            "transposing copy": (lambda x: x.t().contiguous(), (x,)),
            "sum along rows": (lambda x: x.sum(1), (x,)),
            "sum along columns": (lambda x: x.sum(0), (x,)),
            "softmax": (lambda x: x.softmax(1), (x,)),
            "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), (x, weight, bias)),
        }
        for name, (function, inputs) in operations.items():
            yield Case(f"{short_name(dtype)} {name}", function, inputs, {"fusee": compiled(function, settings)})


def matmul(settings: Settings) -> Iterator[Case]:
    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight, bias)

    kinds = ["generated"]
    if settings.device == "cuda":
        kinds += ["cublaslt"] + ["cutlass"] * bool(find_spec("cutlass_library"))
    common = [(128, 768, 768), (128, 3072, 768), (512, 768, 768), (1024, 1536, 384), (1024, 1024, 1024)]
    common += [(2048, 2048, 2048), (4096, 4096, 4096)]
    sizes = {
        torch.bfloat16: [*common, (128, 49152, 576), (2048, 1024, 1024), (8192, 8192, 8192)],
        torch.float32: common,
    }
    for dtype, products in sizes.items():
        for m, n, k in [(32, 48, 64)] if settings.small else sorted(products, key=math.prod):
            shapes = [(m, k), (n, k), (n,)]
            inputs = tuple(torch.randn(shape, dtype=dtype, device=settings.torch_device) for shape in shapes)
            engines = {kind: with_matmul(kind, compiled(linear, settings)) for kind in kinds}
            if dtype == torch.float32:
                engines.pop("cutlass", None)  # Its instances are for halves.
            yield Case(f"{short_name(dtype)} linear {m}x{n}x{k}", linear, inputs, engines, 2 * m * n * k)


def attention(settings: Settings) -> Iterator[Case]:
    def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def decode(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    # Heads, heads of the keys, queries, keys, and the width of a head.
    sizes = [(9, 3, 128, 128, 64), (12, 12, 1024, 1024, 64), (32, 8, 4096, 4096, 128)]
    sizes += [(9, 3, 1, 1024, 64), (32, 8, 1, 4096, 128), (32, 8, 1, 65536, 128)]
    for heads, key_heads, queries, keys, width in [(2, 1, 32, 32, 16), (2, 1, 1, 64, 16)] if settings.small else sizes:
        shapes = [(1, heads, queries, width), *[(1, key_heads, keys, width)] * 2]
        inputs = tuple(torch.randn(shape, dtype=torch.bfloat16, device=settings.torch_device) for shape in shapes)
        function = decode if queries == 1 else prefill
        name = f"{function.__name__} {heads}/{key_heads} heads, {keys}x{width}"
        # The mask halves the work of a prefill.
        flops = 0 if queries == 1 else 2 * heads * queries * keys * width
        yield Case(name, function, inputs, {"fusee": compiled(function, settings)}, flops)


def offsets(settings: Settings) -> Iterator[Case]:
    """Copies of views with a gap after every element and every row, so that no loads widen and no dimensions merge."""

    def gather_up(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous()

    for rank in range(1, 7):
        side = round((4e3 if settings.small else 6e7) ** (1 / rank))
        sizes = [side + dim - rank // 2 + 1 for dim in range(rank)]
        padded = [size + 1 for size in sizes[:-1]] + [2 * sizes[-1]]
        base = torch.randn(padded, dtype=torch.bfloat16, device=settings.torch_device)
        x = base.as_strided(sizes, [*base.stride()[:-1], 2]).detach()
        engines = {"static": compiled(gather_up, settings), "symbolic": compiled(gather_up, settings, dynamic=True)}
        if settings.device == "cuda":
            engines["generic"] = generic_copy
        yield Case(f"rank {rank}: {'x'.join(map(str, sizes))}", gather_up, (x,), engines)


PARTS = {part.__name__: part for part in (bandwidth, matmul, attention, offsets)}
