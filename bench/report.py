"""Turns measurements into the figures of the JSON report, and those into a table."""

import statistics
from dataclasses import asdict
from operator import truediv
from typing import Any

from bench.ceilings import Ceilings
from bench.engines import ENGINES, OWN, PEERS
from bench.race import Race

Json = dict[str, Any]


def summarize(race: Race, ceilings: Ceilings) -> Json:
    arithmetic_seconds = race.flops / ceilings.flops_per_second
    memory_seconds = race.weight_bytes / ceilings.bytes_per_second
    valid = {name: result for name, result in race.results.items() if result.failure is None}
    medians = {name: statistics.median(result.round_seconds) for name, result in valid.items() if result.round_seconds}

    def ratio(name: str, other: str) -> float:
        """Within each round, so that what slows a whole round cancels out."""
        return statistics.median(map(truediv, valid[name].round_seconds, valid[other].round_seconds))

    engines = {name: asdict(result) for name, result in race.results.items()}
    for name, median in medians.items():
        result, row = valid[name], engines[name]
        low, _, high = statistics.quantiles(result.round_seconds, n=4, method="inclusive")
        row["median_seconds"] = median
        row["spread"] = (high - low) / median
        row["flops_per_second"] = race.flops / median
        row["share_of_ceiling"] = max(arithmetic_seconds, memory_seconds) / median
        precision = ENGINES[name].precision
        if own := [other for other in OWN[precision] if other in medians]:
            row["time_over_fusee"] = ratio(name, own[0])
        if name.startswith("fusee") and (peers := [peer for peer in PEERS[precision] if peer in medians]):
            row["speedup_over_fastest_peer"] = min(ratio(peer, name) for peer in peers)
        if baseline := valid.get(ENGINES[name].baseline or ""):
            row["compile_seconds"] = result.first_call_seconds - baseline.first_call_seconds
            row["bytes_over_dynamo"] = result.peak_bytes - baseline.peak_bytes
    return {
        "flops": race.flops,
        "weight_bytes": race.weight_bytes,
        "bound_by": "arithmetic" if arithmetic_seconds >= memory_seconds else "memory",
        "engines": engines,
    }


def geometric_means(workloads: dict[str, Json]) -> dict[str, float]:
    """Each of Fusee's engines' speed-up over the fastest peer. One that failed anywhere gets no mean."""
    means = {}
    for name in ENGINES:
        speedups = [w["engines"].get(name, {}).get("speedup_over_fastest_peer") for w in workloads.values()]
        if speedups and all(speedups):
            means[name] = statistics.geometric_mean(speedups)
    return means


# Heading, key, scale and format.
_COLUMNS = [
    ("ms", "median_seconds", 1e3, "{:.2f}"),
    ("spread", "spread", 1, "{:.0%}"),
    ("/ fusee", "time_over_fusee", 1, "{:.2f}x"),
    ("GFLOP/s", "flops_per_second", 1e-9, "{:.0f}"),
    ("ceiling", "share_of_ceiling", 1, "{:.0%}"),
    ("first s", "first_call_seconds", 1, "{:.2f}"),
    ("compile s", "compile_seconds", 1, "{:.2f}"),
    ("peak MB", "peak_bytes", 1e-6, "{:.0f}"),
    ("extra MB", "bytes_over_dynamo", 1e-6, "{:+.0f}"),
    ("differs", "difference", 1, "{:.0e}"),
    ("cosine", "cosine", 1, "{:.4f}"),
]

_LEGEND = """\
ms: median of the rounds. spread: their interquartile range. / fusee: over its first row in that precision.
ceiling: share of the one that binds in fp32.
first s: the first call (ONNX Runtime and OpenVINO: loading too, but not exporting).
compile s, extra MB: first call and peak memory, less those of Dynamo alone (backend="eager").
differs: largest difference from eager in fp32, as a share of the largest value."""


def table(name: str, workload: Json) -> str:
    lines = [
        f"{name}: {workload['flops'] / 1e9:.2f} GFLOP, {workload['weight_bytes'] / 1e6:.0f} MB of weights read, "
        f"bound by {workload['bound_by']}",
        " " * 18 + "".join(f"{heading:>10}" for heading, *_ in _COLUMNS),
    ]
    for engine, row in workload["engines"].items():
        if row["failure"]:
            lines.append(f"  {engine:<16} FAILED: " + row["failure"].replace("\n", "\n      "))
            continue
        cells = ["-" if row.get(key) is None else form.format(row[key] * scale) for _, key, scale, form in _COLUMNS]
        lines.append(f"  {engine:<16}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def render(report: Json) -> str:
    ceilings = report["ceilings"]
    parts = [
        f"{report['processor']}, {report['threads']} threads. Ceilings in fp32: "
        f"{ceilings['flops_per_second'] / 1e9:.0f} GFLOP/s, {ceilings['bytes_per_second'] / 1e9:.1f} GB/s.",
        *(table(name, workload) for name, workload in report["workloads"].items()),
        _LEGEND,
    ]
    if report["inductor_cache_kept"]:
        parts.append("Inductor's cache was kept, so its compile times may be warm ones.")
    if means := report["geometric_mean_speedups"]:
        heading = "Speed-up over the fastest peer on each workload, geometric mean:"
        parts.append("\n".join([heading, *(f"  {name:<14}{mean:>9.2f}x" for name, mean in means.items())]))
    return "\n\n".join(parts)
