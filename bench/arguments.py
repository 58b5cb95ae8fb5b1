"""The checks that the benchmarks' command lines share."""

import argparse


def parse_checked(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """For a parser with `--rounds` and `--json`. A bad value must not show only after a long run."""
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments
