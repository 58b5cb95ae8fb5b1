"""The options of `torch.compile(..., options={...})`, `fusee.compile` and `fusee.generate`."""

import copy
import threading
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from fusee import _native
from fusee._core.calibration import Calibration, parse_calibration
from fusee._core.frozen import PackedWeights
from fusee._core.internals import OpOverload, OpOverloadPacket, overload_of, packet_name
from fusee._core.weight_names import with_tied_names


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
    skip_padding: bool = False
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
    given = {"mode": mode or "default", **given}
    if isinstance(given.get("device"), torch.device):
        given["device"] = str(given["device"])
    splitting = given.get("splitting_ops") or ()
    given["splitting_ops"] = tuple(
        sorted(map(_operator_name, splitting if isinstance(splitting, list | tuple | set) else [splitting]))
    )
    options = Options(**_native.checked_options(given, OPTION_NAMES))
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
