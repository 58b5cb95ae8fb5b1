"""The list of PyTorch's functions that a run calls, with their operands, by which two runs can be compared.

It is taken above the dispatcher, since PyTorch breaks operators up differently for real tensors and for symbolic sizes.
"""

import hashlib
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.types import py_sym_types

from fusee._core.internals import names, without_torch_function
from fusee._direct import purity
from fusee._direct.formula import FROM_DATA, Formula
from fusee._direct.operands import tensors_in
from fusee._direct.outcome import Outcome
from fusee._direct.trees import VALUES, Kind

# A call's arguments, and the watch on its weights, cover what these ask about a tensor.
_QUERIES = frozenset(
    {"dim", "ndim", "ndimension", "size", "shape", "stride", "numel", "nelement", "__len__", "element_size", "itemsize"}
    | {"nbytes", "dtype", "device", "layout", "type", "get_device", "requires_grad", "is_contiguous", "is_same_size"}
    | {
        "is_floating_point",
        "is_complex",
        "is_signed",
        "is_neg",
        "is_conj",
        "is_nested",
        "is_quantized",
        "is_sparse",
        "is_meta",
    }
    | {
        "is_sparse_csr",
        "is_mkldnn",
        "is_cpu",
        "is_cuda",
        "is_xpu",
        "is_mps",
        "is_xla",
        "is_mtia",
        "is_maia",
        "__hash__",
    }
    | {"result_type", *names.TENSOR_QUERIES, "dim_order", "is_leaf", "names", "has_names", "__dir__"}
)
# On a fake these give a symbol or fail, unless it is a constant.
READING_VALUES = frozenset(
    {"item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"}
    | {"is_nonzero", "equal", "allclose", "__iter__", "__format__"}
)
# A fake would answer these, but not as the real tensor does at each call.
_UNTRACEABLE = frozenset(
    {
        "grad",
        *names.UNTRACEABLE_ATTRIBUTES,
        "data.__set__",
        "numpy",
        "__array__",
        "__dlpack__",
        "__deepcopy__",
        "requires_grad_",
    }
)
# Any other function that gives nothing, such as `backward`, is there for an effect that no operator shows.
_GIVING_NOTHING = ("__setitem__", *names.OPERATORS_WITHOUT_RESULTS)
# Frames of these lie between a caller and the mode.
_PASSING_ON = frozenset(
    names.FORWARDING_MODULES
    | {"torch.overrides", "torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"}
)


@dataclass
class Listing:
    """Plain data. In a call, a tensor is a tuple of its number, an integer is itself, and all else is text."""

    calls: list[list[Any]] = field(default_factory=list)
    # For a result that was no new tensor, the number that it had already.
    aliases: dict[int, int] = field(default_factory=dict)
    # For a tensor that was neither an argument nor a result, where the model holds it.
    origins: dict[int, str] = field(default_factory=dict)


class Transcript:
    def __init__(self, arguments: Sequence[Any], originals: Sequence[Any] = ()) -> None:
        """If the arguments are fakes, `originals` are the real ones, which count as the same."""
        self.refusal: str | None = None
        self.has_raised = False
        self.is_paused = False
        self._listing = Listing()
        self._numbers: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._count = 0
        self._others: dict[int, torch.Tensor] = {}
        for group in (originals, arguments):
            self._count = 0
            for argument in tensors_in(group):
                self._number(argument)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """For a function mode, whose own frame has to be the one that calls this."""
        name = _name_of(function)
        # Only a trace calls `sym_float` and its like, and a fake's `tolist` never reaches the mode.
        is_query = name in _QUERIES and name != "type" or name.startswith("sym_") or name == "tolist"
        if is_query or self.is_paused or not _is_for_model(sys._getframe(2)):
            return run()
        tokens = [name]
        self._add(tokens, args)
        for key, value in kwargs.items():
            tokens.append(key)
            self._add(tokens, (value,))
        try:
            result = run()
        except Exception:
            self.has_raised = True
            self._listing.calls.append([*tokens, "raises"])
            raise
        tensors = tensors_in(result)
        is_value = name in READING_VALUES and (name != "__format__" or args[0].dim() == 0)
        is_about_tensor = any(type(token) is tuple for token in tokens)
        is_operator = str(getattr(function, "__module__", "")).startswith((names.OPS_MODULE, "torch.distributed"))
        is_known = tensors or is_value or not is_about_tensor or name in _QUERIES or _is_empty(result)
        if name in _UNTRACEABLE or not (
            is_known or result is None and (is_operator or name.startswith(_GIVING_NOTHING))
        ):
            self.refusal = self.refusal or f"it uses a tensor's {name}, which no trace can follow"
        for tensor in tensors:
            known = self._known(tensor)
            if known is not None:
                self._listing.aliases[self._count] = known
                self._count += 1
            else:
                self._number(tensor)
        if is_value and name != "__iter__":
            self._add(tokens, (result,))
        with without_torch_function():
            for tensor in tensors:
                tokens += ("gives", str(tensor.dtype), *(() if tensor.is_nested or is_lazy(tensor) else tensor.shape))
        self._listing.calls.append(tokens)
        return result

    def finish(self, outcome: Outcome, paths: dict[int, str], formula: Callable[[Any], Any] | None = None) -> Listing:
        """`paths` are a snapshot's, and `formula` spells a symbolic number."""
        tokens, leaves = ["return", repr(outcome.changed)], iter(outcome.leaves)
        for _, node in outcome.tree.walk():
            if node.kind in (Kind.TENSOR, Kind.NUMBER, Kind.CONSTANT):
                self._add(tokens, (node.facts if node.kind is Kind.CONSTANT else next(leaves),))
            else:
                tokens.append(f"{node.type.__qualname__} {len(node.children)} {node.facts}")
        listing = self._listing
        listing.calls.append(tokens)
        listing.origins = {number: paths[id(x)] for number, x in self._others.items() if id(x) in paths}
        for call in listing.calls if formula else ():
            call[:] = [formula(x) if type(x) in py_sym_types else x for x in call]  # type: ignore[misc]
        return listing

    def _known(self, tensor: torch.Tensor) -> int | None:
        found = self._numbers.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def _number(self, tensor: torch.Tensor) -> int:
        # A strong reference would keep each activation until the run ends.
        self._numbers[id(tensor)] = weakref.ref(tensor), self._count
        self._count += 1
        return self._count - 1

    def _add(self, tokens: list[Any], operands: Iterable[Any]) -> None:
        for operand in operands:
            kind = type(operand)
            if kind is int or kind in py_sym_types:
                tokens.append(operand)
            elif issubclass(kind, torch.Tensor):
                number = self._known(operand)
                if number is None:
                    number = self._number(operand)
                    self._others[number] = operand
                tokens.append((number,))
            elif issubclass(kind, list | tuple | slice):
                tokens.append("[" if kind is not slice else "slice[")
                self._add(tokens, (operand.start, operand.stop, operand.step) if kind is slice else operand)
                tokens.append("]")
            elif issubclass(kind, VALUES):
                tokens.append(repr(operand))
            elif kind is torch.Generator:
                self.refusal = self.refusal or "it draws from a torch.Generator"
            elif hasattr(operand, "tobytes"):
                tokens.append(hashlib.sha256(operand.tobytes()).hexdigest())
            else:
                tokens.append(kind.__qualname__)


def first_mismatch(traced: Listing, real: Listing, sizes: Sequence[int]) -> str | None:
    """Where a trace, at these values of its sizes, differs from a real run."""
    roots: dict[int, int] = {}

    def root(number: int) -> int:
        while number in roots:
            number = roots[number]
        return number

    # Whether an operator such as `contiguous` gives its operand back depends on the sizes.
    for new, old in (*traced.aliases.items(), *real.aliases.items()):
        low, high = sorted((root(new), root(old)))
        if low != high:
            roots[high] = low

    def agree(ours: Any, theirs: Any) -> bool:
        if type(ours) is tuple:
            return type(theirs) is tuple and root(ours[0]) == root(theirs[0])
        if type(ours) is not Formula:
            return ours == theirs
        if ours == FROM_DATA:
            return type(theirs) is not tuple
        value = ours.of(sizes)
        if type(value) is float and isinstance(theirs, str):  # SymPy may reorder the arithmetic.
            return theirs[-1:].isdigit() and math.isclose(value, float(theirs), rel_tol=1e-14)
        return (value if type(value) is int else repr(value)) == theirs

    # Each ends in its return, so lists of different lengths differ before one runs out.
    for number, (ours, theirs) in enumerate(zip(traced.calls, real.calls, strict=False)):
        if ours != theirs and (len(ours) != len(theirs) or not all(map(agree, ours, theirs))):
            return f"call {number} is {_spelled(ours, sizes)} in the trace, but {_spelled(theirs, sizes)} in eager"
    return None if traced.origins == real.origins else "the trace reads other weights than eager does"


def _is_empty(result: Any) -> bool:
    return result is NotImplemented or (isinstance(result, tuple | list) and not result)


def _spelled(call: list[Any], sizes: Sequence[int]) -> str:
    words = (f"%{x[0]}" if type(x) is tuple else str(x.of(sizes) if type(x) is Formula else x) for x in call[:24])
    return f"`{' '.join(words)}`"


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or str(function)
    if name in ("__get__", "__set__"):
        owner = function.__self__
        return getattr(owner, "fget", owner).__name__ + ("" if name == "__get__" else ".__set__")
    return name


def _is_for_model(frame: Any) -> bool:
    """PyTorch's own machinery, such as DTensor's, makes other calls while it is traced."""
    while (module := frame.f_globals.get("__name__")) in _PASSING_ON:
        frame = frame.f_back
    return not purity.is_trusted(module) or module.startswith("numpy")
