"""Draws a report: for each workload, the speed of each way into Fusee as a multiple of the fastest peer's."""

from itertools import cycle
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench import report

_BAR_COLOUR = "#e8a0aa"
_MARKERS = [("o", "#2f6690"), ("x", "#3a9188"), ("s", "#66768c"), ("d", "#222222")]


def plot(document: report.Json, path: Path) -> None:
    """The first way is a bar, and the others are marks."""
    workloads = document["workloads"]
    names = report.worst_first(workloads)
    first, *others = report.ways(workloads)
    totals = report.totals(workloads)

    def speeds(way: str) -> list[float]:
        return [report.speedup(workloads[name], way) or float("nan") for name in names]

    def label(way: str) -> str:
        return f"{way} (mean {totals[way]['geometric mean']:.2f})" if way in totals else way

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusee", "font.size": 9}):
        figure = Figure(figsize=(8, 1.4 + 0.2 * len(names)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(names, speeds(first), color=_BAR_COLOUR, label=label(first))
        axes.bar_label(bars, fmt="%.2f", label_type="center")
        for way, (marker, colour) in zip(others, cycle(_MARKERS)):
            axes.plot(speeds(way), names, marker, color=colour, markersize=4, fillstyle="none", label=label(way))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(y=0.01)
        axes.set_xlabel("speed, where the fastest peer's is 1")
        axes.set_title(f"{document['processor']}, {document['threads']} threads", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
