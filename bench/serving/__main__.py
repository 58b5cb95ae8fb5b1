"""Times `fusee serve` beside the same server over ONNX Runtime and llama.cpp's server, and calls without HTTP."""

import argparse
import sys

from bench import machine, products
from bench.process import ProcessError
from bench.serving import calls, chat, embedding, start

PARTS = {"embedding": embedding, "chat": chat, "start": start, "calls": calls}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="repeatable (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    arguments = parser.parse_args()
    cores = machine.pin(None)
    print(f"{machine.processor_name()}, {cores} cores, which the clients share")
    for part in arguments.part or PARTS:
        PARTS[part].run(cores, max(arguments.rounds, 1))


if __name__ == "__main__":
    try:
        main()
    except (ProcessError, products.ProductError) as error:
        sys.exit(f"bench: {error}")
