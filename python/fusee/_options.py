"""The options of `torch.compile(..., options={...})`."""

from dataclasses import dataclass, field, fields
from typing import Any

from fusee import _native

MODES = ("default",)


@dataclass(frozen=True)
class Options:
    fallback: bool = True
    mode: str = "default"
    passes: dict[str, bool] = field(default_factory=dict)


def parse_options(mode: str | None, given: dict[str, Any]) -> Options:
    names = [option.name for option in fields(Options)]
    for name in given:
        if name not in names:
            raise ValueError(f"fusee: there is no option {name!r}. The options are {', '.join(names)}.")
    given = {"mode": mode or "default", **given}
    options = Options(**given)
    if options.mode not in MODES:
        raise ValueError(f"fusee: there is no mode {options.mode!r}. The modes are {', '.join(MODES)}.")
    if not isinstance(options.fallback, bool):
        raise TypeError(f"fusee: the option 'fallback' must be True or False, not {options.fallback!r}.")
    if not isinstance(options.passes, dict) or not all(
        isinstance(name, str) and isinstance(enabled, bool) for name, enabled in options.passes.items()
    ):
        raise TypeError(f"fusee: the option 'passes' must map names to True or False, but is {options.passes!r}.")
    _native.validate_passes(options.passes)
    return options
