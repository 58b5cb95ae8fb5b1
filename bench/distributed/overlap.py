"""Reads from a profiler's trace how much of the time that data travelled was spent computing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch


def traced_overlap(call: Callable[[], Any], trace: Path) -> dict[str, float]:
    """In seconds. Gloo's spans lie on its own threads, and whatever a run does not spend on a transfer is kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    profile.export_chrome_trace(str(trace))
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("ph") == "X"]
    first, last = min(span["ts"] for span in spans), max(span["ts"] + span["dur"] for span in spans)

    def during(*prefixes: str) -> Any:
        microseconds = np.zeros(int(last - first) + 1, dtype=bool)
        for span in spans:
            if span["name"].startswith(prefixes):
                microseconds[int(span["ts"] - first) : int(span["ts"] + span["dur"] - first)] = True
        return microseconds

    travelling, computing = during("gloo:"), during("fusee::run") & ~during("fusee::start", "fusee::wait")
    return {"travelling": travelling.sum() / 1e6, "overlapped": (travelling & computing).sum() / 1e6}
