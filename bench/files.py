"""Where the benchmark keeps what it can reuse between runs."""

import functools
import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = CHECKOUT / "build" / "bench"


@dataclass(frozen=True)
class WorkloadFiles:
    name: str

    @functools.cached_property
    def folder(self) -> Path:
        """Named after all that decides the model and its weights, so that a stale export is never timed."""
        recipe = (CHECKOUT / "bench" / "workloads.py").read_text() + version("torch") + version("transformers")
        recipe += (CHECKOUT / "bench" / "prepare.py").read_text()
        return CACHE / f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"

    @property
    def inputs(self) -> Path:
        return self.folder / "reference" / "inputs.npz"

    @property
    def outputs(self) -> Path:
        return self.folder / "reference" / "outputs.npz"

    @property
    def cost(self) -> Path:
        return self.folder / "reference" / "cost.json"

    @property
    def shipped(self) -> Path:
        """Built anew for each run."""
        return self.folder / "model.fusee"

    def log(self, process: str) -> Path:
        return self.folder / f"{process}.log"
