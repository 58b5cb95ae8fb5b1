"""Times a model on two ranks of one thread: beside eager and Inductor, and with each pass on and off."""

import argparse
import json
import sys
from typing import Any

import transformers as hf

from bench import machine
from bench.distributed import hosts, prediction
from bench.distributed.rank import PROMPTS
from bench.files import CACHE, CHECKOUT
from bench.language import models
from bench.process import ProcessError

FOLDER = CACHE / "distributed"
PARTS = ("peers", "passes", "prediction")
MODELS = {
    "llama-160m": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "tie_word_embeddings": True,
    },
    "llama-1b": models.LLAMA_1B,
}
# In megabits a second.
LINKS = (None, 1000)


def run(where: hosts.Hosts, part: str, name: str, rounds: int) -> Any:
    folder = FOLDER / name
    if not (folder / "model.safetensors").exists():
        hf.logging.disable_progress_bar()
        models.seeded_llama(MODELS[name]).save_pretrained(FOLDER / "unfinished")
        (FOLDER / "unfinished").rename(folder)
    script = ["-m", "bench.distributed.rank", part, str(folder), str(rounds)]
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(FOLDER / "inductor"), "FUSEE_CACHE_DIR": str(FOLDER / "fusee")}
    return json.loads(hosts.launch(where, script, folder / f"{part}.log", **caches).splitlines()[-1])


def show(title: str, results: dict[str, dict[str, float]]) -> None:
    first = next(iter(results.values()))
    traced = f"{'travelling ms':>15}{'of it computing':>17}" if "travelling" in first else ""
    print(f"\n{title}\n{'':<20}{'prefill ms':>11}{'speed':>7}{'decode ms':>11}{'speed':>7}{traced}")
    for name, own in results.items():
        times = "".join(
            f"{1e3 * own[phase]:>11.1f}{first[phase] / own[phase]:>7.2f}" for phase in ("prefill", "decode")
        )
        overlap = f"{1e3 * own['travelling']:>15.0f}{own['overlapped'] / own['travelling']:>17.0%}" if traced else ""
        print(f"{name:<20}{times}{overlap}", flush=True)


def compare_peers(name: str, rounds: int) -> None:
    report = run(hosts.LOOPBACK, "peers", name, rounds)
    show(f"{name} over loopback, a prompt of {PROMPTS['peers']}.", report["results"])
    print(f"A rank's shards are {report['held']:.1%} of the weights' bytes.")


def compare_passes(name: str, rounds: int) -> None:
    for megabits in LINKS:
        try:
            with hosts.two_hosts(megabits) as pair:
                report = run(pair, "passes", name, rounds)
        except hosts.NoNamespaces as reason:
            return print(f"\nThe passes were not timed: {reason}")
        link = f"{megabits} Mbit/s" if megabits else "a veth pair at full speed"
        show(f"{name} over {link}, a prompt of {PROMPTS['passes']}.", report["results"])
    print(f"The traces of the last are in {(FOLDER / name).relative_to(CHECKOUT)}.")


def predict() -> None:
    print(f"\nPredicted, not measured: Llama 3 70B in bf16 on H100s, per token.\n{'MB sent':>70}{'ms':>9}")
    for ranks in prediction.LINKS:
        for case, strategy, sent, seconds in prediction.predictions(ranks):
            print(f"{ranks:>2} GPUs  {case:<17}{strategy:<36}{sent / 1e6:>8.2f}{1e3 * seconds:>9.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.distributed", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="repeatable (default: all)")
    parser.add_argument(
        "--model", action="append", choices=list(MODELS), help="repeatable (default: both; for the passes, the first)"
    )
    parser.add_argument("--rounds", type=int, default=7, help="default: %(default)s")
    arguments = parser.parse_args()
    parts, rounds = arguments.part or PARTS, max(arguments.rounds, 1)
    try:
        machine.pin(2)
    except ValueError:
        parser.error("two ranks need two processors")
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(f"\n{machine.processor_name()}; two ranks of one thread, in fp32.")
    for name in (arguments.model or MODELS) if "peers" in parts else ():
        compare_peers(name, rounds)
    for name in (arguments.model or list(MODELS)[:1]) if "passes" in parts else ():
        compare_passes(name, rounds)
    if "prediction" in parts:
        predict()


if __name__ == "__main__":
    try:
        main()
    except ProcessError as error:
        sys.exit(f"bench: {error}")
