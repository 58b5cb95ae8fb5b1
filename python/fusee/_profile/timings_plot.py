"""Draws what `fusee.benchmark` measured."""

import os
from typing import Any

try:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("fusee: a plot needs matplotlib. Install fusee[plot], or save a .json file.") from error


def _bars(times: list[dict[str, float]]) -> tuple[list[float], list[list[float]]]:
    below, above = [x["median"] - x["low"] for x in times], [x["high"] - x["median"] for x in times]
    return [x["median"] for x in times], [below, above]


def plot(timings: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """A line for each function over several sizes, or else a bar for each."""
    results, hardware = timings["results"], timings["hardware"]
    names = [entry["name"] for entry in results[0]["contestants"]]
    label = "seconds per call, with a 95% interval"
    # Names are text, even with dollar signs.
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.set_title(hardware["device"] or hardware["processor"], fontsize="medium")
        if len(results) == 1:
            medians, errors = _bars([entry["seconds"] for entry in results[0]["contestants"]])
            axes.barh(names, medians, xerr=errors)
            axes.invert_yaxis()
            axes.set_xlabel(label)
        else:
            lines = []
            for number in range(len(names)):
                medians, errors = _bars([result["contestants"][number]["seconds"] for result in results])
                lines.append(axes.errorbar(range(len(results)), medians, yerr=errors, marker="o", capsize=3))
            axes.set_xticks(range(len(results)), [result["size"] for result in results])
            axes.set(xlabel="size", ylabel=label, yscale="log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            axes.legend(lines, names)
        figure.savefig(path)
