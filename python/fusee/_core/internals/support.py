"""Says clearly when the installed PyTorch is not one that Fusee can use."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

_OLDEST, _NEWEST_TESTED = "2.11", "2.16"


def _unsupported(reason: str) -> ImportError:
    return ImportError(
        f"fusee: PyTorch {torch.__version__} is not supported, as {reason}. "
        f"Install a version from {_OLDEST} to {_NEWEST_TESTED}, or a newer Fusee."
    )


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Surrounds lookups of private names, and reports the first that this PyTorch lacks."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, _OLDEST.split("."))):
        raise _unsupported("it is too old")
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"it lacks a private name that Fusee needs ({error})") from error


def attribute(example: Any, name: str) -> Callable[[Any], Any]:
    """A getter for a private attribute, which `example` must have."""
    getattr(example, name)
    return operator.attrgetter(name)
