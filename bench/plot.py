"""Draws a report: each engine's speed on each workload, as a multiple of the fastest peer's."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.engines import OWN, PEERS
from bench.report import Json

_OWN_COLOUR = "#d1495b"
_PEER_COLOURS = ["#c9ced6", "#9aa5b4", "#66768c", "#2f6690", "#3a9188"]


def plot(report: Json, path: Path) -> None:
    workloads = [workload["engines"] for workload in report["workloads"].values()]
    ran = [name for name in workloads[0] if all("median_seconds" in each[name] for each in workloads)]
    own = [name for name in ran if any(name == names[0] for names in OWN.values())][:1]
    peers = [name for name in ran if any(name in names for names in PEERS.values())]
    colours = dict(zip(peers, _PEER_COLOURS, strict=False)) | dict.fromkeys(own, _OWN_COLOUR)
    key = "time_over_fusee" if own else "median_seconds"
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusee", "font.size": 9}):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        axes = figure.subplots()
        width = 0.8 / len(colours)
        for number, (name, colour) in enumerate(colours.items()):
            speeds = [min(each[other][key] for other in peers or own) / each[name][key] for each in workloads]
            places = [place - 0.4 + (number + 0.5) * width for place in range(len(workloads))]
            bars = axes.bar(places, speeds, width, color=colour, label=name)
            if name in own:
                axes.bar_label(bars, fmt="%.2f")
        axes.set_xticks(range(len(workloads)), list(report["workloads"]))
        axes.set_ylabel("speed, where the fastest peer's is 1")
        axes.set_title(f"{report['processor']}, {report['threads']} threads", fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(colours), frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
