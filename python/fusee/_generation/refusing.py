"""Turns what the compiler or the engine cannot do into the error that users see."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from fusee import _native


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except _native.Unsupported as reason:
        message = f"fusee.generate cannot compile this model: {reason}{_models_line(reason)}. Use model.generate."
        raise RuntimeError(message) from reason


def defined_at(code: Any) -> str:
    """Where a class or a function starts, as the end of a reason. Empty if it has no source file."""
    try:
        return f", at {inspect.getsourcefile(inspect.unwrap(code))}:{inspect.getsourcelines(code)[1]}"
    except (OSError, TypeError):
        return ""


def _models_line(error: BaseException) -> str:
    """The line of the model's own code that a trace had reached, unless the reason names one."""
    places = [
        f", at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if hasattr(frame.f_locals.get("self"), "named_modules")
        and frame.f_globals.get("__name__", "").partition(".")[0] not in ("fusee", "torch")
        and not frame.f_globals.get("__name__", "").startswith("transformers.utils")
    ]
    return places[-1] if places and ".py:" not in str(error) else ""
