"""Where the benchmark keeps what it can reuse between runs."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = CHECKOUT / "build" / "bench"
#: The packages that decide a model and its exports.
PACKAGES = ("torch", "transformers", "timm", "diffusers", "onnxscript", "onnxruntime", "openvino", "nncf")


@functools.cache
def exports_folder() -> Path:
    """Holds nothing of Fusee's, so checkouts can share it. Its name changes with the exporters."""
    sources = [(CHECKOUT / "bench" / name).read_text() for name in ("prepare.py", "quantize.py")]
    recipe = " ".join([*sources, *map(version, PACKAGES)])
    root = Path(os.environ.get("FUSEE_BENCH_CACHE") or CACHE).resolve()
    return root / f"exports-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


@contextlib.contextmanager
def completed(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` only if the writing is not interrupted."""
    yield (part := path.with_stem(f"{path.stem}-part"))
    part.rename(path)


@dataclass(frozen=True)
class WorkloadFiles:
    name: str

    @property
    def folder(self) -> Path:
        """Eager's answers and the exported models, a folder for each product."""
        return exports_folder() / self._stem

    @property
    def inputs(self) -> Path:
        return self.folder / "reference" / "inputs.npz"

    @property
    def outputs(self) -> Path:
        return self.folder / "reference" / "outputs.npz"

    @property
    def cost(self) -> Path:
        return self.folder / "reference" / "cost.json"

    def failure(self, product: str) -> Path:
        """Says why the product could not be made."""
        return self.folder / f"{product}.failed"

    @property
    def shipped(self) -> Path:
        """Built anew for each run."""
        return CACHE / f"{self._stem}.fusee"

    def log(self, process: str) -> Path:
        (CACHE / "logs").mkdir(parents=True, exist_ok=True)
        return CACHE / "logs" / f"{self._stem}.{process}.log"

    @property
    def _stem(self) -> str:
        return re.sub("[/:]", "-", self.name)
