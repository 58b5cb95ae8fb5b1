"""The options of `torch.compile(..., options={...})`, `fusee.compile` and `fusee.generate`."""

import copy
import re
import threading
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from fusee import _native
from fusee._core.calibration import Calibration, parse_calibration
from fusee._core.frozen import PackedWeights
from fusee._core.internals import OpOverload, OpOverloadPacket, overload_of, packet_name
from fusee._core.weight_names import with_tied_names

MODES = ("default", "reduce-overhead", "max-autotune")
WEIGHT_FORMATS = ("bf16", "int8", "int4", "fp8")
_A_DAY = 86400
_DEVICE = re.compile(r"cpu|(cuda|opencl)(:[0-9]{1,4})?")


@dataclass(frozen=True)
class Options:
    cache: bool = True
    # A Calibration, or while its examples run unquantised, an Observer.
    calibration: Any = None
    capture: bool | None = None
    capture_sizes: tuple[int, ...] = ()
    compile_sizes: tuple[int, ...] = ()
    device: str | None = None
    eager_pieces: tuple[int, ...] = ()
    fallback: bool = True
    freeze: bool = False
    keep_exact: tuple[str, ...] = ()
    mode: str = "default"
    passes: dict[str, bool] = field(default_factory=dict)
    quantize: str | None = None
    splitting_ops: tuple[str, ...] = ()
    tuning_seconds: float = 10
    # These two are what the programs of one compiled model share. The second is set once that is warmed up.
    packed_weights: PackedWeights = field(default_factory=PackedWeights, init=False, repr=False, compare=False)
    serving: threading.Event = field(default_factory=threading.Event, init=False, repr=False, compare=False)

    @property
    def captures(self) -> bool:
        return (self.mode == "reduce-overhead" or bool(self.capture_sizes)) if self.capture is None else self.capture

    @property
    def freezes(self) -> bool:
        return self.freeze or self.quantize is not None

    @property
    def is_observed(self) -> bool:
        return self.calibration is not None and self.quantize is None

    @property
    def awaits_calibration(self) -> bool:
        return isinstance(self.calibration, Calibration) and self.calibration.result is None

    @property
    def tunes(self) -> bool:
        return self.mode == "max-autotune"

    @property
    def needs_pieces(self) -> bool:
        return any(getattr(self, name) for name in _ABOUT_PIECES)

    def for_another_model(self) -> "Options":
        return replace(self, calibration=copy.copy(self.calibration))

    def naming_weights_of(self, model: Any) -> "Options":
        """Checks `keep_exact` against a module, and has it name each tied weight in every way."""
        if not (self.keep_exact and isinstance(model, torch.nn.Module)):
            return self
        return replace(self, keep_exact=with_tied_names(self.keep_exact, model))

    def for_dynamo(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES if name not in _ABOUT_PIECES}

    def __reduce__(self) -> Any:
        return parse_options, (None, {name: getattr(self, name) for name in OPTION_NAMES})

    def refuse_if_serving(self, reason: str) -> None:
        if self.serving.is_set():
            raise RuntimeError(
                f"fusee: this call would have to compile after the warm-up, since {reason}. "
                "Warm up with such a call too."
            )


OPTION_NAMES = tuple(option.name for option in fields(Options) if option.init)
_ABOUT_PIECES = ("splitting_ops", "compile_sizes", "capture_sizes", "eager_pieces")


def _numbers(name: str, given: Any, lowest: int) -> tuple[int, ...]:
    is_collection = isinstance(given, list | tuple | set | range)
    if given is not None and not (is_collection and all(type(x) is int and lowest <= x < 2**31 for x in given)):
        raise ValueError(f"fusee: the option {name!r} must be a list of integers from {lowest} up, not {given!r}.")
    return tuple(sorted(set(given or ())))


def _patterns(given: Any) -> tuple[str, ...]:
    patterns = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"fusee: the option 'keep_exact' must be a list of patterns for names, not {given!r}.")
    return tuple(sorted(set(patterns)))


def _operator_name(given: Any) -> str:
    """From an operator, with or without its overload, or from a name: `engine::attention` or `engine.attention`."""
    found = overload_of(given)
    if isinstance(given, str):
        found = torch.ops
        for part in given.removeprefix("torch.ops.").replace("::", ".").split("."):
            found = getattr(found, part, None)
    if isinstance(found, OpOverload):
        return found.name()
    if isinstance(found, OpOverloadPacket):
        return packet_name(found)
    raise ValueError(f"fusee: 'splitting_ops' names {given!r}, but there is no such operator. Is it defined yet?")


def parse_options(mode: str | None, given: dict[str, Any]) -> Options:
    names = OPTION_NAMES
    for name in given:
        if name not in names:
            raise ValueError(f"fusee: there is no option {name!r}. The options are {', '.join(names)}.")
    given = {"mode": mode or "default", **given}
    if isinstance(given.get("device"), torch.device):
        given["device"] = str(given["device"])
    for name, lowest in (("capture_sizes", 1), ("compile_sizes", 1), ("eager_pieces", 0)):
        given[name] = _numbers(name, given.get(name), lowest)
    given["keep_exact"] = _patterns(given.get("keep_exact"))
    splitting = given.get("splitting_ops") or ()
    given["splitting_ops"] = tuple(
        sorted(map(_operator_name, splitting if isinstance(splitting, list | tuple | set) else [splitting]))
    )
    options = Options(**given)
    if options.quantize is not None and options.quantize not in WEIGHT_FORMATS:
        raise ValueError(
            f"fusee: cannot quantize to {options.quantize!r}. The formats are {', '.join(WEIGHT_FORMATS)}."
        )
    if options.mode not in MODES:
        raise ValueError(f"fusee: there is no mode {options.mode!r}. The modes are {', '.join(MODES)}.")
    if type(options.tuning_seconds) not in (int, float) or not 0 < options.tuning_seconds <= _A_DAY:
        raise ValueError(
            f"fusee: the option 'tuning_seconds' must be above 0 and at most {_A_DAY}, not {options.tuning_seconds!r}."
        )
    for name in ("cache", "capture", "fallback", "freeze"):
        switch = options.captures if name == "capture" else getattr(options, name)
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
    return options if options.calibration is None else _with_parsed_calibration(options)


def _with_parsed_calibration(options: Options) -> Options:
    # Options pass through `torch.compile` with their calibration parsed already.
    if getattr(type(options.calibration), "is_parsed", False):
        return options
    if options.quantize not in ("int8", "int4"):
        raise ValueError("fusee: the option 'calibration' needs quantize='int8' or quantize='int4'.")
    if options.device not in (None, "cpu"):
        raise ValueError(f"fusee: the option 'calibration' is for CPUs, but the device is {options.device!r}.")
    return replace(options, calibration=parse_calibration(options.calibration))
