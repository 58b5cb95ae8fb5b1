"""A call's arguments as a trace sees them: what is fixed, and which numbers may vary."""

import copy
import enum
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusee import _native
from fusee._direct.trees import Kind, Path, Tree

# For each dynamic dimension, a name that it shares with those of the same size, or None.
Dims = dict[int, Hashable]
# The tree of a call is (args, kwargs, context).
Call = tuple[tuple[Any, ...], dict[str, Any], Any]

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class Ones(enum.Enum):
    """What a trace does about dynamic sizes of 1, which PyTorch's code and models' often treat apart."""

    # Each is traced as 2. Any dynamic size may be 1 at a call.
    STAND_IN = enum.auto()
    # Each is fixed. The other dynamic sizes may be 1 at a call.
    FIXED = enum.auto()
    # Each is fixed, and the others are at least 2, which makes for a quicker trace.
    APART = enum.auto()


class Varying(enum.Enum):
    # Not even what the option names.
    NONE = enum.auto()
    # All but what the option fixes.
    ALL = enum.auto()


class DynamicDims:
    """The option of that name, and the names of the function's parameters, which it goes by."""

    def __init__(self, function: Callable[..., Any], given: Any, skipped: int = 0) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())[skipped:]
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        if not isinstance(given, Mapping | None):
            raise TypeError(f"fusee: 'dynamic_dims' must map the names of arguments to dimensions, but is {given!r}.")
        names = [p.name for p in parameters]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for name in given or {}:
            if not (name in names or type(name) is int or (takes_any and isinstance(name, str))):
                raise ValueError(f"fusee: 'dynamic_dims' names {name!r}, but the arguments are {', '.join(names)}.")
        self.given: dict[Any, Dims] = {name: _parsed(name, dims) for name, dims in (given or {}).items()}
        # What only a call can show to be a mistake, since the function takes any keyword or position.
        self._undeclared = [x for x in self.given if x not in names and x not in range(len(self._positional))]
        # For arguments that the option does not mention: the dimensions that vary beside the first, by the leaf's path.
        self.varying: Mapping[Path, frozenset[int]] | Varying = {}

    def with_varying(self, varying: "Mapping[Path, frozenset[int]] | Varying") -> "DynamicDims":
        other = copy.copy(self)
        other.varying = varying
        return other

    def refuse_unused(self, call: Call) -> None:
        present = {*range(len(call[0])), *call[1]}
        if unused := [name for name in self._undeclared if name not in present]:
            names = ", ".join([*(self.name_of((0, i)) for i in range(len(call[0]))), *call[1]])
            raise ValueError(f"fusee: 'dynamic_dims' names {unused[0]!r}, but the first call's arguments are {names}.")

    def of(self, path: Path) -> Dims | None:
        """None for an argument that the option does not mention."""
        if self.varying is Varying.NONE:
            return {}
        return self.given.get(path[1], self.given.get(self.name_of(path[:2]).partition("[")[0]))

    def seen_to_vary(self, path: Path, rank: int) -> Iterable[int]:
        return range(rank) if isinstance(self.varying, Varying) else self.varying.get(path, ())

    def name_of(self, path: Path) -> str:
        if len(path) < 2 or path[0] == 2:
            return ("the number of arguments", "the keywords", "grad mode, autocast or another of PyTorch's settings")[
                path[0]
            ]
        name = path[1]
        if path[0] == 0:
            known = len(self._positional)
            name = self._positional[name] if name < known else f"{self._rest}[{name - known}]"
        return name + "".join(f"[{key!r}]" for key in path[2:])


def _parsed(name: Any, dims: Any) -> Dims:
    if isinstance(dims, int):
        dims = [dims]
    if dims is None or isinstance(dims, list | tuple | set):
        dims = dict.fromkeys(dims or ())
    if not isinstance(dims, dict) or not all(type(dim) is int for dim in dims):
        raise TypeError(f"fusee: 'dynamic_dims' gives {dims!r} for {name!r}, which is not a dimension or several.")
    return dict(dims)


@dataclass
class Leaf:
    """A tensor, or an integer that may vary, which counts as having one dimension."""

    path: Path
    name: str
    value: Any
    dynamic: Dims
    # For each dimension: a constant, the dimension whose size times stride it is, as `(dim,)`, or None for any.
    strides: list[Any] = field(default_factory=list)

    @property
    def sizes(self) -> list[int]:
        return [self.value] if isinstance(self.value, int) else list(self.value.shape)


class Arguments:
    def __init__(self, call: Call, dynamic_dims: DynamicDims) -> None:
        self._dims = dynamic_dims
        self.leaves: list[Leaf] = []
        self.varying = {} if isinstance(dynamic_dims.varying, Varying) else dict(dynamic_dims.varying)
        self.tree = _native.tree_of_arguments(call, self._as_leaf)
        by_path = {leaf.path: leaf for leaf in self.leaves}
        # All that one trace takes to be fixed.
        self.description = {
            dynamic_dims.name_of(path): _describe(node, by_path.get(path)) for path, node in self.tree.walk() if path
        }

    def unread(self) -> Iterator[tuple[str, type, str]]:
        """Each attribute that the tree leaves out: where it is, its owner's class, and its name."""
        for path, node in self.tree.walk():
            for name, child in zip(node.facts, node.children, strict=True) if node.kind is Kind.OBJECT else ():
                if child.kind is Kind.UNREAD:
                    yield self._dims.name_of((*path, name)), node.type, name

    def rebuilt(self) -> Call:
        """The call as it was, in new containers."""
        return self.tree.build(leaf.value for leaf in self.leaves)

    def _as_leaf(self, path: Path, value: Any) -> Tree | None:
        if len(path) < 2 or path[0] == 2:
            return None
        dims, name = self._dims.of(path), self._dims.name_of(path)
        if type(value) is int and (self._dims.seen_to_vary(path, 1) if dims is None else dims and len(path) == 2):
            self.leaves.append(Leaf(path, name, value, {0: next(iter((dims or {0: None}).values()))}))
            return Tree(Kind.NUMBER, int)
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in _PLAIN_TENSORS or value.is_nested or value.layout != torch.strided:
            raise _native.Unsupported(f"{name} is not a plain tensor")
        if value.is_neg() or value.is_conj():
            raise _native.Unsupported(f"{name} is not a plain tensor, but a lazily negated or conjugated one")
        rank = value.dim()
        if len(path) == 2 and not all(-rank <= dim < rank for dim in dims or ()):
            raise ValueError(f"fusee: 'dynamic_dims' gives {list(dims or ())} for {name}, which has {rank} dimensions.")
        chosen = dict.fromkeys((0, *self._dims.seen_to_vary(path, rank))) if dims is None else dims
        dynamic = {dim % rank: label for dim, label in chosen.items() if -rank <= dim < rank}
        self.leaves.append(Leaf(path, name, value, dynamic, _explain_strides(value, dynamic)))
        device = None if value.is_cpu else value.device
        return Tree(
            Kind.TENSOR, type(value), (value.dtype, device, value.requires_grad, rank, value.layout, value.is_complex())
        )


def _explain_strides(tensor: torch.Tensor, dynamic: dict[int, Any]) -> list[Any]:
    rank = tensor.dim()
    if tensor.is_contiguous():
        return [1 if dim == rank - 1 else (dim + 1,) for dim in range(rank)]
    strides: list[Any] = list(tensor.stride())
    inner = None
    order = sorted(range(rank), key=lambda dim: (tensor.stride(dim), tensor.size(dim) != 1, -dim))
    for place, dim in enumerate(order):
        stride = tensor.stride(dim)
        if stride > 0 and inner is not None and stride == tensor.size(inner) * tensor.stride(inner):
            strides[dim] = (inner,)
        # PyTorch cannot order two free strides, so an inner one is free only if it spans a dynamic size.
        elif stride > 1 and dynamic and (place == rank - 1 or not dynamic.keys().isdisjoint(order[:place])):
            strides[dim] = None
        inner = dim if stride > 0 else inner
    return strides


def _describe(node: Tree, leaf: Leaf | None) -> str:
    if node.kind is Kind.REPEATED:
        return f"the same object as another argument (number {node.facts})"
    if leaf is None:
        details = len(node.children) if node.kind is Kind.SEQUENCE else node.facts
        if node.kind is Kind.CONSTANT and hasattr(details, "__qualname__"):
            return f"{details.__module__}.{details.__qualname__}"
        return repr(details) if node.kind is Kind.CONSTANT else f"{node.type.__qualname__}({details})"
    if node.kind is Kind.NUMBER:
        return "any integer"
    tensor = leaf.value
    sizes = ", ".join("*" if dim in leaf.dynamic else str(size) for dim, size in enumerate(leaf.sizes))
    strides = "" if tensor.is_contiguous() else f" with the strides {leaf.strides}"
    gradients = ", requiring gradients" if tensor.requires_grad else ""
    return f"{node.type.__name__} {tensor.dtype}[{sizes}] on {tensor.device}{strides}{gradients}"
