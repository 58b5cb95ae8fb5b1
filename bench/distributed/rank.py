"""One of two ranks: `torchrun -m bench.distributed.rank PART FOLDER ROUNDS`. The first prints the results as JSON."""

import json
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from transformers.distributed import DistributedConfig

from bench.distributed.engines import Fusee, Outcome, PyTorch
from bench.distributed.overlap import traced_overlap
from bench.language.models import prompts
from fusee._core.dtensors import shard_of

STEPS = 17
PROMPTS = {"peers": 128, "passes": 512}


def _switches(sequence: bool, fusion: bool, overlap: bool = True) -> dict[str, bool]:
    return {"sequence_parallel": sequence, "collective_fusion": fusion, "overlap_collectives": overlap}


PASSES = {
    "neither": _switches(False, False),
    "collective_fusion": _switches(False, True),
    "sequence_parallel": _switches(True, False),
    "both": _switches(True, True),
    "both, no overlap": _switches(True, True, overlap=False),
    "chosen by cost": {},
}


def race(engines: dict[str, Callable[[], Outcome]], rounds: int) -> dict[str, dict[str, float]]:
    """The ranks have to take the same turns, so these are fixed: each round starts one engine later."""
    names = list(engines)
    tokens = {name: engines[name]()[0] for name in names}
    if any(own != tokens[names[0]] for own in tokens.values()):
        sys.exit(f"the engines' tokens differ: {tokens}")
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    for turn in range(rounds * len(names)):
        name = names[(turn + turn // len(names)) % len(names)]
        dist.barrier()
        outcomes[name].append(engines[name]())
    return {
        name: {"prefill": statistics.median(x[1] for x in own), "decode": statistics.median(x[2] for x in own)}
        for name, own in outcomes.items()
    }


def held_share(model: Any) -> float:
    """Fusee reads the shards where they lie, and so adds no copy."""
    return sum(shard_of(x).nbytes for x in model.parameters()) / sum(x.nbytes for x in model.parameters())


@torch.no_grad()
def main(part: str, folder: Path, rounds: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
    model = hf.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_plan="auto"))
    engines: dict[str, Any] = {name: Fusee(model, passes=passes) for name, passes in PASSES.items()}
    if part == "peers":
        engines = {"eager": PyTorch(model, False), "inductor": PyTorch(model, True), "fusee": Fusee(model)}
    prompt = prompts(1, PROMPTS[part])
    results = race({name: partial(engine, prompt, STEPS) for name, engine in engines.items()}, rounds)
    for name in results if part == "passes" else ():
        trace = folder / f"trace-{name.replace(', ', '-').replace(' ', '-')}-{dist.get_rank()}.json"
        dist.barrier()
        results[name] |= traced_overlap(partial(engines[name], prompt, 1), trace)
    if dist.get_rank() == 0:
        print(json.dumps({"results": results, "held": held_share(model)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
