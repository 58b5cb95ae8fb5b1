"""Turns measurements into the figures of the JSON report, and those into tables."""

import statistics
from dataclasses import asdict
from operator import truediv
from typing import Any

from bench.answers import ALLOWED_ERROR, USABLE_COSINE
from bench.ceilings import Ceilings
from bench.engines import ENGINES, FULL_PRECISION, is_fusee
from bench.race import Race
from bench.workloads import FIXED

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
        rivals = [other for other in medians if ENGINES[other].precision == ENGINES[name].precision]
        if own := list(filter(is_fusee, rivals)):
            row["time_over_fusee"] = ratio(name, own[0])
        if is_fusee(name) and (peers := [other for other in rivals if not is_fusee(other)]):
            usable = [peer for peer in peers if engines[peer]["cosine"] >= USABLE_COSINE]
            row["speedup_over_fastest_peer"], fastest = min((ratio(peer, name), peer) for peer in usable or peers)
            row["fastest_peer"], row["has_usable_peer"] = fastest, bool(usable)
            row["is_accurate"] = row["error"] <= max(engines[fastest]["error"], ALLOWED_ERROR)
        if is_fusee(name) and ENGINES[name].precision != "f32" and FULL_PRECISION in medians:
            row["speedup_over_fp32"] = ratio(FULL_PRECISION, name)
        if ENGINES[name].fusee_options is not None:
            row["compile_seconds"] = result.first_call_seconds - median
        if result.build_seconds is not None:
            row["compile_seconds"] = result.build_seconds
        if baseline := valid.get(ENGINES[name].baseline or ""):
            row["compile_seconds"] = result.first_call_seconds - baseline.first_call_seconds
            row["bytes_over_dynamo"] = result.peak_bytes - baseline.peak_bytes
    return {
        "flops": race.flops,
        "weight_bytes": race.weight_bytes,
        "bound_by": "arithmetic" if arithmetic_seconds >= memory_seconds else "memory",
        "engines": engines,
    }


def ways(workloads: dict[str, Json]) -> list[str]:
    """Fusee's engines that were entered with a peer in their precision."""
    entered = dict.fromkeys(name for each in workloads.values() for name in each["engines"])
    contested = {ENGINES[name].precision for name in entered if not is_fusee(name)}
    return [name for name in entered if is_fusee(name) and ENGINES[name].precision in contested]


def speedup(workload: Json, way: str) -> float | None:
    return workload["engines"].get(way, {}).get("speedup_over_fastest_peer")


def counts(workload: Json, way: str) -> bool:
    """False if the speed-up is over peers whose answers are all unusable."""
    return workload["engines"].get(way, {}).get("has_usable_peer", True)


def worst_first(workloads: dict[str, Json]) -> list[str]:
    """By the first way's speed-up, with its failures at the top."""
    way = ways(workloads)[0]
    return sorted(workloads, key=lambda name: speedup(workloads[name], way) or 0)


def by_set(workloads: dict[str, Json]) -> dict[str, dict[str, Json]]:
    sets: dict[str, dict[str, Json]] = {}
    for name, workload in workloads.items():
        sets.setdefault("fixed set" if name in FIXED else "other workloads", {})[name] = workload
    return sets


def totals(workloads: dict[str, Json]) -> dict[str, dict[str, float]]:
    """Of each way's speed-ups over the fastest usable peer. A way that lacks one anywhere gets no totals."""
    found = {}
    for way in ways(workloads):
        counted = [workload for workload in workloads.values() if counts(workload, way)]
        speedups = [figure for workload in counted if (figure := speedup(workload, way))]
        if counted and len(speedups) == len(counted):
            found[way] = {"geometric mean": statistics.geometric_mean(speedups), "minimum": min(speedups)}
    return found


# Heading, key, scale and format.
_COLUMNS = [
    ("ms", "median_seconds", 1e3, "{:.4g}"),
    ("spread", "spread", 1, "{:.0%}"),
    ("/ fusee", "time_over_fusee", 1, "{:.2f}x"),
    ("GFLOP/s", "flops_per_second", 1e-9, "{:.0f}"),
    ("ceiling", "share_of_ceiling", 1, "{:.0%}"),
    ("first s", "first_call_seconds", 1, "{:.2f}"),
    ("compile s", "compile_seconds", 1, "{:.2f}"),
    ("peak MB", "peak_bytes", 1e-6, "{:.0f}"),
    ("extra MB", "bytes_over_dynamo", 1e-6, "{:+.0f}"),
    ("differs", "difference", 1, "{:.0e}"),
    ("error", "error", 1, "{:.2%}"),
    ("cosine", "cosine", 1, "{:.4f}"),
]

_LEGEND = """\
ms: median of the rounds. spread: their interquartile range. / fusee: over its first row in that precision.
ceiling: share of the one that binds in fp32.
first s: the first call (files, ONNX Runtime and OpenVINO: loading too, but not exporting).
compile s: that of `fusee build`, or the first call less a steady one, or less that of Dynamo alone (backend="eager").
extra MB: peak memory less that of Dynamo alone. Under PyTorch, a peak includes the model and the imported libraries.
differs: largest difference from eager in fp32, as a share of the largest value.
error: L2 norm of that difference, as a share of the answer's. Both are of the worst output."""


def table(name: str, workload: Json) -> str:
    lines = [
        f"{name}: {workload['flops'] / 1e9:.2f} GFLOP, {workload['weight_bytes'] / 1e6:.0f} MB of weights read, "
        f"bound by {workload['bound_by']}",
        " " * 20 + "".join(f"{heading:>10}" for heading, *_ in _COLUMNS),
    ]
    for engine, row in workload["engines"].items():
        if row["failure"]:
            lines.append(f"  {engine:<18} FAILED: " + row["failure"].replace("\n", "\n      "))
            continue
        cells = ["-" if row.get(key) is None else form.format(row[key] * scale) for _, key, scale, form in _COLUMNS]
        lines.append(f"  {engine:<18}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)


def heading(report: Json) -> str:
    ceilings = report["ceilings"]
    return (
        f"{report['processor']}, {report['threads']} threads. Ceilings in fp32: "
        f"{ceilings['flops_per_second'] / 1e9:.0f} GFLOP/s, {ceilings['bytes_per_second'] / 1e9:.1f} GB/s."
    )


def _price_of_narrowing(engines: Json, way: str) -> list[str]:
    row = engines.get(way, {})
    if "fastest_peer" not in row:
        return ["-"] * 4
    over_fp32 = f"{row['speedup_over_fp32']:.2f}" if "speedup_over_fp32" in row else "-"
    errors = [f"{each['error']:.2%}" for each in (row, engines[row["fastest_peer"]])]
    return [over_fp32, *errors, "yes" if row["is_accurate"] else "NO"]


def ranking(title: str, workloads: dict[str, Json]) -> str:
    own = ways(workloads)
    width = max(len(name) for name in [*workloads, "geometric mean"]) + 2

    def line(label: str, cells: list[str], peer: str = "") -> str:
        return f"{label:<{width}}" + "".join(f"{cell:>16}" for cell in cells) + f"   {peer}".rstrip()

    narrow = own[0] if ENGINES[own[0]].precision != "f32" else None
    headings = [*own, *(["over own fp32", "error", "peer's error", "accurate"] if narrow else [])]
    lines = [f"Speed over the fastest peer's, {title} ({len(workloads)}):", line("", headings, "fastest peer")]
    for name in worst_first(workloads):
        engines = workloads[name]["engines"]
        missing = {way: "FAILED" if engines.get(way, {}).get("failure") else "-" for way in own}
        cells = [f"{figure:.2f}" if (figure := speedup(workloads[name], way)) else missing[way] for way in own]
        peer = next((row["fastest_peer"] for row in engines.values() if "fastest_peer" in row), None)
        note = f"{peer}, {engines[peer]['median_seconds'] * 1e3:.4g} ms" if peer else ""
        if not all(counts(workloads[name], way) for way in own):
            note += f"; left out, as no peer has a cosine of {USABLE_COSINE}"
        lines.append(line(name, cells + (_price_of_narrowing(engines, narrow) if narrow else []), note))
    found = totals(workloads)
    for label in ("geometric mean", "minimum"):
        lines.append(line(label, [f"{found[way][label]:.2f}" if way in found else "-" for way in own]))
    if narrow:
        lines.append(f"accurate: the error of {narrow} is at most the peer's, or {ALLOWED_ERROR:.0%}.")
    return "\n".join(lines)


def conclusion(report: Json) -> str:
    parts = [_LEGEND]
    if report["inductor_cache_kept"]:
        parts.append("Inductor's cache was kept, so its compile times may be warm ones.")
    parts += [ranking(title, workloads) for title, workloads in by_set(report["workloads"]).items() if ways(workloads)]
    return "\n\n".join(parts)
