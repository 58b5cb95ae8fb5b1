"""The tables for `_native.Snapshot`, which finds the state that a model's code reads besides its arguments."""

import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusee._core.internals import STATE_DICT_TABLES
from fusee._direct.reading import Reading

# Fusee keeps what it has compiled for a model under this name.
OWN_ATTRIBUTE = "_fusee"
# Caches of Python's, and a hash in transformers' generation configs that is salted anew in each process.
SKIPPED = frozenset({OWN_ATTRIBUTE, "_original_object_hash", "_abc_impl", "__slotnames__", "__warningregistry__"})
UNREAD_BY_FORWARD = frozenset(vars(torch.nn.Module())) - Reading().attributes - set(STATE_DICT_TABLES)
OF_EVERY_CLASS = frozenset({"__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__orig_bases__"})
OF_EVERY_MODULE = frozenset({"__builtins__", "__loader__", "__spec__", "__doc__", "__cached__", "__file__", "__path__"})
# All that a computed name finds in their modules is code.
PACKAGES_OF_CODE = ("torch", "numpy", "math", "operator")
ATTRIBUTE_GETTERS = (operator.attrgetter, operator.methodcaller)
BUILTIN_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)


class Setting(NamedTuple):
    """A root that stands for what `read` gives: a number or a string."""

    read: Callable[[], Any]


def settings_named_in(reading: Reading) -> list[tuple[str, Setting]]:
    """Those that trusted code reads for the model, each with its path."""
    is_about_ranks = not reading.attributes.isdisjoint(("is_initialized", "get_rank", "get_world_size"))
    return [("this process's rank", Setting(_place_among_ranks))] if is_about_ranks else []


def _place_among_ranks() -> str:
    ranks = torch.distributed
    return (
        f"{ranks.get_rank()} of {ranks.get_world_size()}" if ranks.is_available() and ranks.is_initialized() else "none"
    )
