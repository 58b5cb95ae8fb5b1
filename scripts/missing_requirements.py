"""Prints the requirements in pyproject.toml that this environment lacks: to build, to run, and of the named extras."""

import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def is_met(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False


def main(extras: list[str]) -> None:
    settings = tomllib.loads(Path("pyproject.toml").read_text())
    wanted = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    for extra in extras:
        wanted += settings["project"]["optional-dependencies"][extra]
    for requirement in dict.fromkeys(wanted):
        if not is_met(Requirement(requirement)):
            print(requirement)


if __name__ == "__main__":
    main(sys.argv[1:])
