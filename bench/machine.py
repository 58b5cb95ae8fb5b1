"""Describes the machine, and picks the processors that all engines share."""

import os
import platform
from pathlib import Path


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.split(":", 1)[1].strip()
    return platform.machine()


def pin(threads: int | None) -> int:
    """Confines this process and its children to `threads` processors (default: one per core); returns how many."""
    allowed = sorted(os.sched_getaffinity(0))
    cores: dict[str, int] = {}
    for cpu in allowed:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if threads is None:
        threads = len(cores)
    if not 1 <= threads <= len(allowed):
        raise ValueError(f"--threads must be between 1 and {len(allowed)} on this machine")
    whole_cores_first = sorted(allowed, key=lambda cpu: cpu not in cores.values())
    os.sched_setaffinity(0, whole_cores_first[:threads])
    return threads
