"""`fusee.benchmark`: the native race, on Python's callables."""

from __future__ import annotations

import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import fusee._native as _native

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Timings:
    """Prints as a table."""

    def __init__(self, heats: list[_native.Heat], device: str) -> None:
        self._table: str = _native.heats_as_table(heats)
        self._json: str = _native.heats_as_json(heats, device)

    def __repr__(self) -> str:
        return self._table.rstrip()

    def to_dict(self) -> dict[str, Any]:
        """The hardware, and for each size the winner and each function's samples, median and interval, in seconds."""
        return dict(json.loads(self._json))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, or with matplotlib as a plot, by the name's ending."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            Path(path).write_text(self._json + "\n", encoding="utf-8")
        elif suffix in _PLOT_SUFFIXES:
            from fusee._profile.timings_plot import plot

            plot(self.to_dict(), path)
        else:
            raise ValueError(f"fusee: cannot save to {path}. The name must end in .json, {', '.join(_PLOT_SUFFIXES)}.")


def _by_name(functions: Any) -> dict[str, Callable[..., Any]]:
    if isinstance(functions, Mapping):
        pairs = [(str(name), function) for name, function in functions.items()]
    else:
        several = functions if isinstance(functions, list | tuple) else [functions]
        pairs = [(getattr(function, "__name__", type(function).__name__), function) for function in several]
    if not pairs or not all(callable(function) for _, function in pairs):
        raise TypeError("fusee.benchmark takes a function, a list of them, or a dict from names to them.")
    names = [name for name, _ in pairs]
    return {
        name if names.count(name) == 1 else f"{name} #{number}": function
        for number, (name, function) in enumerate(pairs, 1)
    }


def _cuda_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def _wait_for_cuda() -> None:
    if cuda := _cuda_in_use():
        cuda.synchronize()


def _timer(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], synchronize: Callable[[], Any]
) -> Callable[[int], float]:
    def time_calls(calls: int) -> float:
        # A collection would fall on whichever function happens to be running.
        collects = gc.isenabled()
        gc.disable()
        try:
            synchronize()
            start = time.perf_counter()
            for _ in repeat(None, calls):
                function(*args, **kwargs)
            synchronize()
            return time.perf_counter() - start
        finally:
            if collects:
                gc.enable()

    return time_calls


def benchmark(
    functions: Callable[..., Any] | Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    /,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    sizes: Iterable[Any] | None = None,
    inputs: Callable[[Any], Any] | None = None,
    seconds: float = 1.0,
    synchronize: Callable[[], Any] | None = None,
) -> Timings:
    """Times one function, or several in alternation, for about `seconds` at each size: print that, or `save` it.

    At each of `sizes` the functions get what `inputs` makes of it, or else the size itself, before `args`.
    """
    named = _by_name(functions)
    if not isinstance(args, tuple | list):
        raise TypeError(f"fusee.benchmark takes 'args' as a tuple, as in args=(x,), not as a {type(args).__name__}.")
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"fusee.benchmark takes a number above 0 for 'seconds', not {seconds!r}.")
    if sizes is None and inputs is not None:
        raise TypeError("fusee.benchmark calls 'inputs' with each of 'sizes', which are missing.")

    def heat(label: str, first: Any) -> _native.Heat:
        given = (*(first if isinstance(first, tuple) else [first]), *args)
        timers = [
            (name, _timer(each, given, kwargs or {}, synchronize or _wait_for_cuda)) for name, each in named.items()
        ]
        return _native.race(label, timers, seconds, warm_up_seconds=seconds / 10 / len(named))

    if sizes is None:
        heats = [heat("", ())]
    else:
        heats = [heat(str(size), inputs(size) if inputs else (size,)) for size in sizes]
    if not heats:
        raise ValueError("fusee.benchmark got no size in 'sizes'.")
    cuda = _cuda_in_use()
    return Timings(heats, cuda.get_device_name() if cuda else "")
