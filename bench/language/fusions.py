"""Times each fusion on and off, in turns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import fusee
from bench.language import fusion_cases as cases

WIDTH, HEADS, SHARED_HEADS, HEAD_SIZE = 2048, 16, 4, 128
NO_ROWS = {"passes": {"fuse_rows": False}}
NO_MERGE = {"passes": {"merge_projections": False}}


def _contenders(tokens: int) -> dict[str, tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]]:
    def both(function: Any, off: dict[str, Any], arguments: list[torch.Tensor], **options: Any) -> Any:
        on, other = (
            fusee.compile(function, dict.fromkeys(range(len(arguments))), fallback=False, **options, **x)
            for x in ({}, off)
        )
        return on, other, arguments

    x, scale = torch.randn(tokens, WIDTH), torch.tensor(0.02)
    contenders = {}
    for scaling in ("static", "token", "group"):
        fused = cases.norm_and_quantize(cases.llama_norm, scaling, cases.FP8, adds=True)
        contenders[f"residual, norm, fp8 by {scaling}"] = both(
            fused, NO_ROWS, [x, x.clone(), torch.randn(WIDTH), scale]
        )
    for scaling in ("token", "group"):
        fused = cases.silu_and_quantize(scaling, torch.int8)
        contenders[f"SiLU, multiply, int8 by {scaling}"] = both(fused, NO_ROWS, [torch.randn(tokens, 4 * WIDTH), scale])
    arguments = cases.cache_arguments(1, tokens, HEADS, SHARED_HEADS, HEAD_SIZE, 512)
    contenders["QK-norm, rotary, cache"] = both(cases.norm_rotate_and_cache(cases.llama_norm), NO_ROWS, arguments)
    for name, widths in (("Q, K and V", [WIDTH, 512, 512]), ("gate and up", [2 * WIDTH] * 2)):
        contenders[name] = both(cases.Projections(WIDTH, widths), NO_MERGE, [x], quantize="int8")

    # An epilogue has no switch, so here two programs stand for the unfused form.
    qkv = [torch.randn(1, HEADS, tokens, HEAD_SIZE) for _ in range(3)]
    attention = fusee.compile(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), dict.fromkeys("qkv")
    )
    quantize = fusee.compile(
        lambda y, scale: cases.quantized(y.transpose(1, 2).flatten(2), "static", cases.FP8, scale), {"y": []}
    )
    on = fusee.compile(cases.attention_and_quantize("static", cases.FP8), dict.fromkeys("qkv"))
    contenders["attention, static fp8"] = on, lambda q, k, v, scale: quantize(attention(q, k, v), scale), [*qkv, scale]
    return contenders


def _measure(function: Callable[..., Any], arguments: list[torch.Tensor]) -> tuple[float, float]:
    """Microseconds and launches, for each call."""
    calls, launches, start = 20, fusee.counters()["kernel_launches"], time.perf_counter()
    for _ in range(calls):
        function(*arguments)
    return 1e6 * (time.perf_counter() - start) / calls, (fusee.counters()["kernel_launches"] - launches) / calls


@torch.no_grad()
def run(threads: int, rounds: int) -> dict[str, Any]:
    torch.set_num_threads(threads)
    report = {}
    for tokens in (1, 256):
        print(f"\n{f'{tokens} tokens of {WIDTH}':<36}{'on, us':>9}{'off, us':>9}{'gain':>7}  launches")
        for name, (on, off, arguments) in _contenders(tokens).items():
            runs = [(_measure(on, arguments), _measure(off, arguments)) for _ in range(3 * rounds + 1)][1:]
            fused, unfused = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
            gain, launches = statistics.median(b[0] / a[0] for a, b in runs), [side[1] for side in runs[0]]
            report[f"{name}, {tokens} tokens"] = {"on": fused, "off": unfused, "gain": gain, "launches": launches}
            print(
                f"  {name:<34}{fused:>9.1f}{unfused:>9.1f}{gain:>7.2f}  {launches[0]:.0f} of {launches[1]:.0f}",
                flush=True,
            )
    return report
