"""Turns the collectives that write in place into those that graphs hold."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.internals.distributed import functional_forms


def functional_form(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """A call such as `dist.all_reduce` as a functional collective and a copy, by the table that Dynamo uses."""
    forms, reduction_names = functional_forms()
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if function not in forms or given.get("async_op"):
        raise _native.Unsupported(f"torch.distributed.{function.__name__} has no functional form for this call")
    if "op" in given:
        given["op"] = reduction_names[given["op"]]
    given["group"] = given.get("group") or torch.distributed.group.WORLD
    return functools.partial(forms[function], **given)
