"""Replaces a method of someone else's class for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(kind: type, name: str, replacement: Any) -> Iterator[None]:
    own = dict(vars(kind))
    setattr(kind, name, replacement)
    try:
        yield
    finally:
        if name in own:
            setattr(kind, name, own[name])
        else:
            delattr(kind, name)
