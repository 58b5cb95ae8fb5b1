"""Tells which result of `forward` one of sentence-transformers' methods reads, so that the others can be dead.

Its `forward` also returns every token's embedding, and so would compute all padding.
"""

import inspect
import types
from collections.abc import Callable
from typing import Any

from fusee._core.internals import has_hooks

_KEYS = {"predict": "scores", "rank": "scores"} | dict.fromkeys(
    ("encode", "encode_query", "encode_document"), "sentence_embedding"
)


def key_read_by(method: types.MethodType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """None if other results may be read too, as by a subclass or a hook."""
    module, key = method.__self__, _KEYS.get(method.__name__)
    if key is None or not type(module).__module__.startswith("sentence_transformers.") or has_hooks(vars(module)):
        return None
    try:
        given = inspect.signature(method).bind_partial(*args, **kwargs)
    except TypeError:
        return None
    given.apply_defaults()
    return key if given.arguments.get("output_value", kwargs.get("output_value", key)) == key else None


def giving_only(key: str, forward: Callable[..., Any]) -> Callable[..., Any]:
    def pooled(input: Any, **kwargs: Any) -> Any:
        # Each module adds its results to the dict that it is given.
        results = forward(dict(input), **kwargs)
        return {key: results[key]} if key in results else results

    return pooled
