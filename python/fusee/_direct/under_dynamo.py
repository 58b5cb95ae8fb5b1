"""Serves the calls that no trace of Fusee's own can stand for: through Dynamo, and where that cannot, in eager."""

import builtins
import collections
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from fusee import _native
from fusee._core.falling_back import fall_back
from fusee._core.options import Options
from fusee._direct.purity import is_installed
from fusee._direct.reading import Reading
from fusee._direct.witness import Witness
from fusee._native import Snapshot

# Older versions also miss changes to closures and defaults, and give a bounded deque more items than it holds.
_GUARDS_THE_MODEL = torch.__version__ >= "2.16"
_NAMES_BEYOND_DYNAMO = frozenset({"environ", "getenv", "random", "__subclasses__"})


class UnderDynamo:
    """`witness` is that of the refused call, if it had one."""

    def __init__(self, function: Callable[..., Any], options: Options, witness: Witness | None) -> None:
        self._function, self._options = function, options
        from fusee._core.internals.dynamo import dynamo_config  # Slow, and a warm start may never get here.

        self._patch_config = dynamo_config.patch
        self._compiled: Any = torch.compile(function, backend="fusee", options=options.for_dynamo())
        roots, reading = (witness.roots, witness.reading) if witness else ({}, Reading())
        if _GUARDS_THE_MODEL:
            # Dynamo takes the environment, orders of keys, and much of Python's and PyTorch's own code, to be constant.
            chains = [(names, chain) for names, chain in reading.chains if _leads_into_library(names, chain[0])]
            roots, reading = {}, Reading(reading.attributes, chains=chains, variables=reading.variables)
        self._unguarded = Snapshot(roots, reading).watch
        for value in witness.objects if witness else ():
            if type(value) is collections.OrderedDict and len(value) > 1:
                self._unguarded.members("the order of an OrderedDict", value.keys())
        self._watched = self._unguarded.as_arguments()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None and not _native.is_unchanged(*self._watched):
            self._compiled = None
            path = next((change.path for change in self._unguarded.changes()), "a library")
            fall_back(f"torch.compile cannot see that {path} has changed", self._options)
        if (compiled := self._compiled) is None:
            _native.count("fallback_calls", 1)
            return self._function(*args, **kwargs)
        # A frame that Dynamo fails on then runs in eager, and a hook that is added later is seen.
        with self._patch_config(suppress_errors=True, skip_nnmodule_hook_guards=False):
            return compiled(*args, **kwargs)


def is_beyond_dynamo(witness: Witness) -> bool:
    """Whether Dynamo too would differ from eager.

    It draws other random numbers than Python and NumPy, reads the environment and a class's subclasses only once,
    bypasses caches, and lets no `except` clause catch a kernel's error.
    """
    reading = witness.reading
    own = (code for code in reading.codes if code.co_filename in reading.files and not is_installed(code, None))
    caches = (x.__wrapped__ for x in witness.objects if type(x) is functools._lru_cache_wrapper)
    return (
        witness.has_raised
        or any(not _NAMES_BEYOND_DYNAMO.isdisjoint(code.co_names) for code in own)
        or any("random" in str(type(x).__module__).split(".") for x in witness.objects)
        or any(hasattr(x, "__code__") and not is_installed(x.__code__, x.__module__) for x in caches)
    )


def _leads_into_library(namespace: dict[str, Any], name: str) -> bool:
    value = namespace.get(name)
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] == "torch"
    return name not in namespace and name in vars(builtins)
