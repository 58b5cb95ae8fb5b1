"""Draws a seeded sample of workloads from all the architectures of timm and transformers.

The two libraries take turns, and within one each architecture is equally likely. One that exceeds the budget at a
batch of 1 is passed over. One that eager cannot run, or neither ONNX Runtime nor OpenVINO, is skipped with a note.
Fusee has no say in the draw.
"""

import contextlib
import json
import random
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass

import timm
import torch

from bench import products
from bench.architectures import MODEL_MAPPING_NAMES
from bench.engines import PEERS
from bench.files import WorkloadFiles, exports_folder
from bench.prepare import count_flops
from bench.process import in_child
from bench.workloads import construct

MOST_PARAMETERS = 130e6
MOST_FLOPS = 30e9
BUDGET = f"at most {MOST_PARAMETERS / 1e6:.0f} million parameters and {MOST_FLOPS / 1e9:.0f} GFLOP a call"

BATCHES = (1, 1, 2, 3, 4, 8, 16)
TOKENS = (16, 24, 40, 64, 96, 128, 200, 256)
#: Of an image's published side, or of a second or two of sound.
SCALES = (0.7, 0.85, 1, 1, 1.15, 1.3)


@dataclass(frozen=True)
class Cost:
    """Of an architecture at a batch of 1. `flops` stays infinite if it has too many parameters."""

    size: int | None = None
    flops: float = float("inf")
    error: str | None = None


def draw(seed: int, wanted_products: list[str], skip: Callable[[str, str], None]) -> Iterator[str]:
    """Yields workloads whose products are in the cache. `skip` is told of each that cannot be run, and why."""
    libraries = [
        _runnable(library, sorted(names), random.Random(f"{library} {seed}"), wanted_products, skip)
        for library, names in (("timm", timm.list_models()), ("hf", MODEL_MAPPING_NAMES))
    ]
    while libraries:
        library = libraries.pop(0)
        if name := next(library, None):
            yield name
            libraries.append(library)


def _runnable(
    library: str, names: list[str], chance: random.Random, wanted_products: list[str], skip: Callable[[str, str], None]
) -> Iterator[str]:
    for name in chance.sample(names, len(names)):
        architecture = f"{library}/{name}"
        tokens, scale, batches = chance.choice(TOKENS), chance.choice(SCALES), chance.sample(BATCHES, len(BATCHES))
        cost = _remembered_cost(architecture, tokens, scale)
        if cost.error:
            skip(architecture, f"eager cannot run its default configuration on plain inputs: {cost.error}")
        if not (batch := next((batch for batch in batches if batch * cost.flops <= MOST_FLOPS), None)):
            continue
        workload = f"{architecture}:{batch}" + (f"x{cost.size}" if cost.size else "")
        files = WorkloadFiles(workload)
        try:
            failures = products.ensure(files, list(dict.fromkeys([*wanted_products, *PEERS["f32"]])))
        except products.ProductError as error:
            skip(workload, f"eager cannot run it: {error}")
            continue
        if all(peer in failures for peer in PEERS["f32"]):
            skip(workload, f"neither ONNX Runtime nor OpenVINO runs it; see {files.folder}")
        else:
            yield workload


def _remembered_cost(architecture: str, tokens: int, scale: float) -> Cost:
    path = exports_folder() / "costs" / f"{architecture}-{tokens}-{scale}-{MOST_PARAMETERS:.0f}.json"
    if not path.exists():
        try:
            cost = in_child(_cost, architecture, tokens, scale)
        except BrokenProcessPool:
            cost = Cost(error="its process died")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(cost)))
    return Cost(**json.loads(path.read_text()))


def _cost(architecture: str, tokens: int, scale: float) -> Cost:
    try:
        with torch.device("meta"):
            model, inputs = construct(architecture)
        if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
            return Cost()
        first = next(iter(inputs.values()))
        if "input_ids" in inputs:
            size = tokens
        elif first.dim() == 4:
            size = max(round(first.shape[-1] * scale / 32), 1) * 32
        else:
            size = round(first.shape[1] * scale)
        # Some architectures take only their published size.
        with contextlib.suppress(Exception):
            return Cost(size, _flops(f"{architecture}:1x{size}"))
        return Cost(None, _flops(architecture))
    except Exception as error:
        return Cost(error=f"{type(error).__name__}: {' '.join(str(error).split())[:120]}")


def _flops(workload: str) -> int:
    """Without arithmetic if possible, since some take minutes; but a model may branch on its inputs' values."""
    with contextlib.suppress(Exception), torch.device("meta"):
        return count_flops(*construct(workload))
    return count_flops(*construct(workload))
