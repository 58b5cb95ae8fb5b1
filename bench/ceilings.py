"""Builds and runs the program that measures the machine's ceilings."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench.files import CACHE


@dataclass(frozen=True)
class Ceilings:
    flops_per_second: float
    bytes_per_second: float

    def best(self, other: "Ceilings") -> "Ceilings":
        """Noise only ever lowers a reading, so the highest is the truest."""
        return Ceilings(
            max(self.flops_per_second, other.flops_per_second), max(self.bytes_per_second, other.bytes_per_second)
        )


def build() -> Path:
    """Always builds afresh: the checkout may have moved to another processor."""
    program = CACHE / "ceilings"
    CACHE.mkdir(parents=True, exist_ok=True)
    # With narrower vectors forced on Fusee, the ceiling is theirs.
    processor = "haswell" if os.environ.get("FUSEE_CPU") in ("avx2", "avxvnni") else "native"
    flags = ["-std=c++20", "-O2", f"-march={processor}", "-ffp-contract=fast", "-pthread"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run([os.environ.get("CXX", "g++"), *flags, str(source), "-o", str(program)], check=True)
    return program


def measure(program: Path, threads: int) -> Ceilings:
    return Ceilings(**json.loads(subprocess.check_output([str(program), str(threads)])))
