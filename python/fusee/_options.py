"""The options of `torch.compile(..., options={...})`."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from fusee import _native

MODES = ("default", "reduce-overhead")
_DEVICE = re.compile(r"cpu|(cuda|opencl)(:[0-9]{1,4})?")


@dataclass(frozen=True)
class Options:
    capture: bool | None = None
    device: str | None = None
    fallback: bool = True
    freeze: bool = False
    mode: str = "default"
    passes: dict[str, bool] = field(default_factory=dict)

    @property
    def captures(self) -> bool:
        return self.mode == "reduce-overhead" if self.capture is None else self.capture


def parse_options(mode: str | None, given: dict[str, Any]) -> Options:
    names = [option.name for option in fields(Options)]
    for name in given:
        if name not in names:
            raise ValueError(f"fusee: there is no option {name!r}. The options are {', '.join(names)}.")
    given = {"mode": mode or "default", **given}
    if isinstance(given.get("device"), torch.device):
        given["device"] = str(given["device"])
    options = Options(**given)
    if options.mode not in MODES:
        raise ValueError(f"fusee: there is no mode {options.mode!r}. The modes are {', '.join(MODES)}.")
    for name, switch in (("capture", options.captures), ("fallback", options.fallback), ("freeze", options.freeze)):
        if not isinstance(switch, bool):
            raise TypeError(f"fusee: the option {name!r} must be True or False, not {switch!r}.")
    if options.device is not None and not (isinstance(options.device, str) and _DEVICE.fullmatch(options.device)):
        raise ValueError(
            f"fusee: there is no device {options.device!r}. The devices are cpu, cuda and opencl, which reaches "
            "Intel's and AMD's GPUs; a number picks one of several, as in 'opencl:1'."
        )
    if not isinstance(options.passes, dict) or not all(
        isinstance(name, str) and isinstance(enabled, bool) for name, enabled in options.passes.items()
    ):
        raise TypeError(f"fusee: the option 'passes' must map names to True or False, but is {options.passes!r}.")
    _native.validate_passes(options.passes)
    return options
