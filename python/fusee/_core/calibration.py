"""The option `calibration`: a model's example calls, and what they showed once they have run."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fusee import _native
from fusee._core.locks import new_lock

Example = tuple[tuple[Any, ...], dict[str, Any]]


class Calibration:
    """Its `repr` tells results apart, for the cache."""

    is_parsed = True

    def __init__(self, examples: list[Example]) -> None:
        self.examples = examples
        self.result: _native.Calibration | None = None
        self._digest = ""
        self._lock = new_lock()

    def settle(self, find: Callable[[], _native.Calibration]) -> None:
        """Calls `find`, unless there is a result already."""
        with self._lock:
            if self.result is None:
                result = find()
                self._digest = hashlib.sha256(pickle.dumps(result)).hexdigest()
                self.result = result

    def __repr__(self) -> str:
        return f"Calibration({self._digest})"

    def __reduce__(self) -> Any:
        """A copy is for another model, and calibrates that."""
        return Calibration, (self.examples,)


def parse_calibration(given: Any) -> Calibration:
    if not isinstance(given, list | tuple):
        raise TypeError(f"fusee: the option 'calibration' must be a list of calls, not a {type(given).__name__}.")
    if not given:
        raise ValueError("fusee: the option 'calibration' is empty. Give it at least one call, or leave it out.")
    return Calibration([_example(call, number) for number, call in enumerate(given)])


def name_of_example(number: int) -> str:
    return f"calibration[{number}]"


def refusal_of(name: str, error: Exception) -> ValueError:
    return ValueError(f"fusee: the model cannot take {name}: {str(error).removeprefix('fusee: ')}")


def _example(call: Any, number: int) -> Example:
    if isinstance(call, Mapping):
        return (), dict(call)
    if isinstance(call, tuple | list | torch.Tensor):
        return (call,) if isinstance(call, torch.Tensor) else tuple(call), {}
    raise TypeError(
        f"fusee: {name_of_example(number)} must be a tuple of arguments or a dict of keywords, "
        f"not a {type(call).__name__}."
    )
