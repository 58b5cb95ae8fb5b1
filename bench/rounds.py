"""Times several contestants in alternating rounds."""

import json
from collections.abc import Callable

from fusee import _native


def alternate(workers: dict[str, Callable[[int], float]], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Fusee's own race. A worker gives the time of a call from so many; the result has that of each round."""
    timers = [(name, lambda calls, measure=measure: measure(calls) * calls) for name, measure in workers.items()]
    heat = _native.race("", timers, 0, fewest_rounds=rounds, sample_seconds=seconds)
    (result,) = json.loads(_native.heats_as_json([heat], ""))["results"]
    return {entry["name"]: entry["samples"] for entry in result["contestants"]}
