"""Turns what the compiler or the engine cannot do into the error that users see."""

import contextlib
from collections.abc import Iterator

from fusee import _native


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except _native.Unsupported as reason:
        raise RuntimeError(f"fusee.generate cannot compile this model: {reason}. Use model.generate.") from reason
