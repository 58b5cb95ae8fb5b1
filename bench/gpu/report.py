"""Turns the GPU benchmark's measurements into figures and tables."""

import statistics
from collections import defaultdict

from bench.gpu.crew import Json, Member

PROFILE_LINES = 14

_LEGEND = """\
latency: a call and a synchronisation, the median of the rounds' medians. queued: calls back to back, per call.
compile: torch.compile and the first call, less Dynamo's own time by its timers (a frame's, less its backend's).
error: the norm of the difference from eager in a wider dtype, as a share of that answer's; at most twice eager's."""


def heading(members: list[Member]) -> str:
    known = next((member.result for member in members if member.is_alive), None)
    return (
        f"{known['device']}, PyTorch {known['torch']}, models in {known['dtype']}" if known else "Nothing could start."
    )


def compile_times(engine: str, results: dict[str, Json]) -> str:
    seconds = {name: each["first_call_seconds"] for name, each in results.items() if "first_call_seconds" in each}
    return f"first calls of {engine}: " + ", ".join(f"{name} {first:.1f} s" for name, first in seconds.items())


def summarize(engines: dict[str, Json]) -> dict[str, Json]:
    for result in engines.values():
        if not result.get("failure"):
            low, median, high = statistics.quantiles(result["latency_rounds"], n=4, method="inclusive")
            result["latency_seconds"] = median
            result["spread"] = (high - low) / median
            result["back_to_back_seconds"] = statistics.median(result["back_to_back_rounds"])
    return engines


def workload_table(name: str, engines: dict[str, Json]) -> str:
    lines = [f"\n{name:<18} latency us  spread  queued us  compile s    error  eager's"]
    for engine, row in engines.items():
        if "latency_seconds" not in row:
            lines.append(f"  {engine:<16} FAILED: {row['failure']}")
            continue
        compile_time = f"{row['compile_seconds']:.2f}" if "compile_seconds" in row else "-"
        lines.append(
            f"  {engine:<16}{row['latency_seconds'] * 1e6:11.0f}{row['spread']:8.0%}"
            f"{row['back_to_back_seconds'] * 1e6:11.0f}{compile_time:>11}{row['error']:9.1e}{row['eager_error']:9.1e}"
            f"  {row.get('note', '')}".rstrip()
        )
    return "\n".join(lines)


def _over_fusee(engines: dict[str, Json], peer: str, key: str) -> float | None:
    """Only where both gave right answers."""
    rows = [engines.get(name, {}) for name in (peer, "fusee")]
    return rows[0][key] / rows[1][key] if all("latency_seconds" in row and key in row for row in rows) else None


def geometric_means(workloads: dict[str, dict[str, Json]]) -> dict[str, dict[str, float]]:
    """Each peer's times over Fusee's. One that failed anywhere gets no mean."""
    means: dict[str, dict[str, float]] = defaultdict(dict)
    for peer in next(iter(workloads.values())):
        for key in ("latency_seconds", "back_to_back_seconds", "compile_seconds"):
            ratios = [ratio for engines in workloads.values() if (ratio := _over_fusee(engines, peer, key))]
            if peer != "fusee" and len(ratios) == len(workloads):
                means[peer][key] = statistics.geometric_mean(ratios)
    return means


def summary(workloads: dict[str, dict[str, Json]], means: dict[str, dict[str, float]]) -> str:
    names = list(next(iter(workloads.values())))
    lines = ["", _LEGEND, "", f"{'latency us / compile s':<22}" + "".join(f"{name:>18}" for name in names)]
    for workload, engines in workloads.items():
        cells = [
            f"{row['latency_seconds'] * 1e6:.0f}" + (f" / {row['compile_seconds']:5.2f}" if name != "eager" else "")
            if "latency_seconds" in row
            else "FAILED"
            for name, row in engines.items()
        ]
        lines.append(f"  {workload:<20}" + "".join(f"{cell:>18}" for cell in cells))
    words = {"latency_seconds": "latency", "back_to_back_seconds": "queued", "compile_seconds": "compile"}
    for peer, ratios in means.items():
        figures = ", ".join(f"{words[key]} {ratio:.2f}x" for key, ratio in ratios.items())
        lines.append(f"{peer} over Fusee, geometric mean: {figures}")
    return "\n".join(lines)


def kernel_table(part: str, result: Json) -> str:
    cases = result.get("cases", {})
    names = list(dict.fromkeys(name for case in cases.values() for name in case["engines"] if name != "eager"))
    names.append("eager")
    lines = [f"\n{part + ': us on the device, rate':<36}" + "".join(f"{name:>20}" for name in names)]
    copy_rate = 0.0
    for name, case in cases.items():
        work, unit = (case["flops"] * 1e-12, "TF/s") if case["flops"] else (case["bytes"] * 1e-9, "GB/s")
        seconds = {engine: row["seconds"] for engine, row in case["engines"].items()}
        cells = [f"{seconds[n] * 1e6:.1f} {work / seconds[n]:5.0f} {unit}" if n in seconds else "-" for n in names]
        lines.append(f"  {name:<34}" + "".join(f"{cell:>20}" for cell in cells))
        if name.endswith("device-to-device copy"):
            copy_rate = case["bytes"] / seconds["eager"]
        elif copy_rate and "fusee" in seconds:
            rate = case["bytes"] / seconds["fusee"]
            lines[-1] += f"  Fusee: {rate / copy_rate:.0%} of the copy"
            if nominal := result["nominal_bytes_per_second"]:
                lines[-1] += f", {rate / nominal:.0%} of {nominal * 1e-9:.0f}"
    if result.get("failure"):
        lines.append(f"FAILED: {result['failure']}")
    return "\n".join(lines)


def profile_table(title: str, kernels: list[tuple[str, float]]) -> str:
    by_name: dict[str, list[float]] = defaultdict(list)
    for name, seconds in kernels:
        by_name[name].append(seconds * 1e6)
    lines = [f"\n{title}: {len(kernels)} kernels, {sum(map(sum, by_name.values())):.0f} us"]
    for name, times in sorted(by_name.items(), key=lambda item: -sum(item[1]))[:PROFILE_LINES]:
        lines.append(f"{sum(times):7.1f} ={len(times):4} x{statistics.mean(times):6.2f}  {name[:70]}")
    return "\n".join(lines)
