"""What a run of a model's code could read, as far as the lines that ran show it."""

import types
from dataclasses import dataclass, field
from typing import Any

from fusee._core.internals import FORWARD_HOOK_TABLES, MEMBER_TABLES
from fusee._direct.bytecode import Chain

# Read by Python or by PyTorch on the code's behalf.
_ALWAYS_READ = ("forward", "training", *MEMBER_TABLES, *FORWARD_HOOK_TABLES)


@dataclass
class Reading:
    # Any object's attribute of one of these names may have been read.
    attributes: set[str] = field(default_factory=lambda: set(_ALWAYS_READ))
    # Those that only methods have read, of their `self`, each with the kind of that and of each of its bases.
    own_attributes: set[tuple[str, str]] = field(default_factory=set)
    # The kinds of object, as `kind_of` names them, whose attributes were reached by names that were computed.
    # C compares and prints a namespace by all of its attributes.
    reflected: set[str] = field(default_factory=lambda: {"types.SimpleNamespace"})
    reflects_on_all: bool = False
    # The functions that ran, whose closures count. Equal code stands for them, so that one may be made anew.
    codes: set[types.CodeType] = field(default_factory=set)
    # These two are in the order of the run. A chain comes with where it starts: some globals, or `sys.modules`.
    chains: list[tuple[dict[str, Any], Chain]] = field(default_factory=list)
    # The keys of `os.environ`, encoded, or None for all.
    variables: list[Any] = field(default_factory=list)
    # What it has asked of trusted code, whose answer may change: each function with its arguments, and that in words.
    questions: dict[tuple[Any, ...], str] = field(default_factory=dict)
    # The source files that ran, other than Python's and PyTorch's.
    files: set[str] = field(default_factory=set)

    def may_read(self, kind: str, name: str) -> bool:
        is_named = name in self.attributes or (kind, name) in self.own_attributes
        return is_named or self.reflects_on_all or kind in self.reflected
